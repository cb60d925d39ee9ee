"""Built-in sets, tables, arrays and speech, and how they are split."""

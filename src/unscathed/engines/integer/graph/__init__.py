"""An integer graph as plain data, which checks itself."""

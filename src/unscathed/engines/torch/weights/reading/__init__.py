"""Telling what each stored tensor is, by watching the operators that one run of the module calls."""

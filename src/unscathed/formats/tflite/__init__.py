"""TFLite int8 files, read as integer graphs and written with faults in them."""

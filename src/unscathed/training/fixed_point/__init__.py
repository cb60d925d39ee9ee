"""The fixed-point deep network of Lee, Hwang and Sung (2014), stage by stage."""

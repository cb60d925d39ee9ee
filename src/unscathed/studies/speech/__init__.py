"""The study of Lee, Hwang and Sung (2014)."""

"""Models, and the three engines that evaluate their networks."""

"""Models, and the three engines that evaluate their networks."""

import unscathed.support.kernel_cache  # noqa: F401

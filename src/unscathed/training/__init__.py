"""The training methods, each a scikit-learn classifier."""

import unscathed.support.kernel_cache  # noqa: F401

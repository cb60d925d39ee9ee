"""The schemes of protection, by the names that users and files give them."""

from unscathed.hardware.error_correction import ErrorCorrection
from unscathed.hardware.protection import Protection
from unscathed.hardware.redundancy import TripleRedundancy

SCHEMES: dict[str, type[Protection]] = {kind.scheme: kind for kind in (TripleRedundancy, ErrorCorrection)}

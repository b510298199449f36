"""Scans and hashes a whole tensor without raising on corruption, for `check` and `repair`."""

from dataclasses import dataclass

from puna.checkpoint.integrity.scan import CorruptionScanner
from puna.checkpoint.integrity.verify import CHECKSUM_MISMATCH
from puna.formats import checksum
from puna.formats.tensor import Tensor


@dataclass(frozen=True)
class ScanResult:
    digest: str
    scan_error: str | None
    has_checksum_mismatch: bool
    warnings: list[str]

    @property
    def corruption(self) -> str | None:
        return self.scan_error or (CHECKSUM_MISMATCH if self.has_checksum_mismatch else None)


def scan_tensor(name: str, tensor: Tensor, expected_digest: str | None) -> ScanResult:
    scanner = CorruptionScanner(name, tensor)
    hasher = checksum.Hash()
    scan_error = None
    for first_row, chunk in tensor.iterate_chunks():
        scan_error = scan_error or scanner.find_corruption(first_row, chunk)
        hasher.update(chunk.data)
    digest = hasher.hexdigest()
    # A matching checksum shows that any anomaly was in the original weights.
    warnings = [] if scan_error or digest == expected_digest else scanner.warnings
    return ScanResult(digest, scan_error, expected_digest not in (None, digest), warnings)

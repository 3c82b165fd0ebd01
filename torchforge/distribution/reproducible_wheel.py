"""A wheel writer without timestamps. It is a separate module so that the `wheel` library can be imported lazily."""

import stat
import zipfile

from wheel.wheelfile import WheelFile  # type: ignore[import-untyped]


class ReproducibleWheelFile(WheelFile):  # type: ignore[misc]
    """Gives every member the default timestamp of the ZIP format, so that equal content produces equal bytes."""

    def writestr(self, name: str, content: bytes | str, mode: int = 0o644) -> None:
        """Add the regular file `name` with the permissions `mode`. `WheelFile.close` also calls this, for RECORD."""
        member = zipfile.ZipInfo(name)
        member.external_attr = (stat.S_IFREG | mode) << 16
        super().writestr(member, content, zipfile.ZIP_DEFLATED)

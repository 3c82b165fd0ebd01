import zipfile

from torchforge.distribution.wheel_format import WheelMember, write_wheel


def test_members_have_fixed_timestamp(tmp_path):
    wheel = tmp_path / "sample-1-py3-none-any.whl"
    write_wheel(wheel, [WheelMember("sample.py", b"")])
    with zipfile.ZipFile(wheel) as archive:
        assert {member.date_time[0] for member in archive.infolist()} == {1980}

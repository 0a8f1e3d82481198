"""Writing whole files, and the room for them."""

import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from ds4mlx.checkpoint import disk
from ds4mlx.files import atomic_write

CORE_FOUNDATION = """
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
static char url, number, key;
void *kCFURLVolumeAvailableCapacityForImportantUsageKey = &key;
int held;
bool has_answer;
void *CFURLCreateFromFileSystemRepresentation(void *allocator, const char *path, long length, bool is_folder) {
    return length == (long)strlen(path) && ++held ? &url : 0;
}
bool CFURLCopyResourcePropertyForKey(void *of, void *asked, void **value, void *error) {
    *value = has_answer && of == &url && asked == &key && ++held ? &number : 0;
    return true;
}
bool CFNumberGetValue(void *of, long type, int64_t *value) { return *value = of == &number && type == 4 ? 6e11 : 0; }
void CFRelease(void *object) { held -= object == &url || object == &number; }
"""


@pytest.mark.parametrize(
    ("before", "limit", "after"), [(0o600, 0o666, 0o600), (0o664, 0o666, 0o664), (0o644, 0o600, 0o600)]
)
def test_a_replaced_file_keeps_its_mode(tmp_path, before, limit, after):
    path = tmp_path / "file"
    path.touch()
    path.chmod(before)
    with atomic_write(path, mode=limit) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == after
    assert path.stat().st_mode & 0o777 == after


@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in for Core Foundation is written in C")
@pytest.mark.parametrize(("is_apfs", "expected"), [(True, 600 * 10**9), (False, 1000)])
def test_on_a_mac_purgeable_space_counts_as_free(tmp_path, monkeypatch, is_apfs, expected):
    library = str(tmp_path / "CoreFoundation.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=CORE_FOUNDATION.encode(), check=True)
    loaded = disk.ctypes.CDLL(library)
    disk.ctypes.c_bool.in_dll(loaded, "has_answer").value = is_apfs
    monkeypatch.setattr(disk, "_CORE_FOUNDATION", library)
    monkeypatch.setattr(disk, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert disk.free_bytes(tmp_path / "new") == expected
    assert disk.ctypes.c_int.in_dll(loaded, "held").value == 0

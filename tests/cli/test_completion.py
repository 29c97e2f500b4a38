import shutil
import subprocess

import pytest


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ch", "chat"),
        ("run --prec", "--precision"),
        ("run --precision e", "exact"),
        ("run --image a", "a.png"),
        ("run -m granite", "granite-docling"),
        ("pull a", "a.png"),
    ],
)
def test_bash_completes(command, typed, offered):
    press_tab = f"""
        COMP_WORDS=(visum {typed}); COMP_CWORD={len(typed.split())}
        $(complete -p visum | sed 's/.*-F //'); echo "${{COMPREPLY[@]}}"
    """
    script = command("completion", "bash").out + press_tab
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True).stdout.split() == [offered]


def test_the_zsh_script_describes_the_flags(command):
    script = command("completion", "zsh").out
    assert script.startswith("#compdef visum")
    assert "(exact fast)" in script

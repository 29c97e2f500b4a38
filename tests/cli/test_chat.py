import io
import shutil
from pathlib import Path

import pytest
import tiny

from visum.cli.chat import dropped_paths

LETTERS = "root ::= [a-z]{12}"


def test_a_chat_on_a_terminal(terminal, model, pictures):
    shutil.copy("b.png", "my scan.png")
    expected = model.chat()
    child = terminal("run", "--image", "a.png", "--grammar", LETTERS)

    def enter(keys, reply):
        child.expect_exact("> ")
        child.send(keys + "\r")
        child.expect_exact(reply)

    def answer(prompt, *images):
        return expected.ask(prompt, images, grammar=LETTERS).text

    enter("/image gone.png", "gone.png does not exist")
    enter("/imgae", "is not a command")
    enter("hat is it?\x01W", answer("What is it?", pictures[0]))  # Ctrl-A goes to the line's start
    enter("\x1b[A", answer("What is it?"))  # the up arrow
    enter("/image 'my scan.png' ", "Added my scan.png")
    enter("And <image>?", answer("And <image>?", pictures[1]))
    enter("/clear", "empty")
    expected.clear()
    enter("Hi", answer("Hi"))
    enter(f"'{Path.cwd()}/my scan.png' ", "to the next message")  # dragged in, with no /image
    enter("\x1b[200~One\rTwo\x1b[201~", answer("One\nTwo", pictures[1]))  # as a terminal sends a paste
    enter("/help", "\r/image FILE adds")  # not within an error
    enter("/exit", "\n")
    child.read()
    assert child.wait() == 0


def test_ctrl_c_stops_an_answer_then_a_line_then_the_chat(terminal, model):
    begun = model.ask("Hi", logit_bias={70: 1000}, max_tokens=20).text
    child = terminal("chat", "-p", "Hi", "-l", "70+1000", "-n", "1000000", "-c", "1000000")
    for send_again in (True, False):
        child.expect_exact(begun)
        child.sendintr()
        child.expect_exact("stopped")
        child.expect_exact("> ")
        child.send("Again")
        child.expect_exact("Again")
        if send_again:
            child.send("\r")
    wait_for_keys(child)
    child.sendintr()
    child.expect_exact("> ")
    wait_for_keys(child)
    child.sendintr()
    assert "Traceback" not in child.read()
    assert child.wait() == 130


def wait_for_keys(child):
    """Python's readline module notices a signal only while it waits for a key."""
    with pytest.raises(pytest.importorskip("pexpect").TIMEOUT):
        child.expect_exact("no such output", timeout=1)


def test_a_chat_from_a_pipe_prints_only_answers_and_ends_at_a_failure(command, model, pictures, monkeypatch):
    monkeypatch.setattr(
        "sys.stdin", io.StringIO("\ufeff/image a.png\r\n\r\nOne\r\nTwo\r\n/image gone.png\r\nThree\r\n")
    )
    done = command("chat", "-m", tiny.checkpoint("lfm2-vl"), "-sys", "s", "--grammar", LETTERS)
    chat = model.chat(system="s")
    texts = [chat.ask("One", pictures[0], grammar=LETTERS).text, chat.ask("Two", grammar=LETTERS).text]
    assert (done.status, done.out.splitlines()) == (1, texts)


@pytest.mark.parametrize(
    "typed", ["{}/my scan.png", "'{}/my scan.png'", '"{}/my scan.png"', r"{}/my\ scan.png", "file://{}/my%20scan.png"]
)
def test_dragged_paths(typed, tmp_path):
    Path("my scan.png").touch()
    assert dropped_paths(typed.format(tmp_path)) == [f"{tmp_path}/my scan.png"]


def test_apostrophes_and_several_files(monkeypatch, tmp_path):
    Path("Jo's dog's.png").touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    assert dropped_paths("Jo's dog's.png") == ["Jo's dog's.png"]
    assert dropped_paths("a.png b.png") == ["a.png", "b.png"]
    assert dropped_paths("a.png gone.png") == ["a.png gone.png"]
    assert dropped_paths("Jo's.png") == ["Jo's.png"]
    assert dropped_paths("'a.png' '~/b.png'") == ["a.png", f"{tmp_path}/b.png"]

"""Running a drafter along a known answer."""

from itertools import islice


def misses(drafter, tokenizer, answer, reach=50):
    """The answer's text up to each token that was not guessed, with that token. A pass takes up to `reach` guesses."""
    ids, written, found = tokenizer.encode_continuation(answer), 0, []
    while written < len(ids):
        guesses = [token for token, _ in islice(drafter.propose(), reach)]
        right = next((n for n, token in enumerate(guesses) if ids[written + n :][:1] != [token]), len(guesses))
        if written + right < len(ids) and (right < len(guesses) or not guesses):
            right += 1
            found.append(b"".join(map(tokenizer.token_bytes, ids[: written + right])).decode(errors="replace"))
        drafter.follow(ids[written : written + right])
        written += right
    return found

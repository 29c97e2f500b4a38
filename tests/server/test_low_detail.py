import pytest
import tiny
from server.harness import bits, data_url, encoded, expected, image, load, refusal, serving, uncached
from tiny.variants import family

from visum.errors import RequestError
from visum.preprocessing.plan import low_detail_plan, plan_within

PICTURE = tiny.picture(320, 180)


def low(pixels):
    return {"type": "image_url", "image_url": {"url": data_url(encoded(pixels)), "detail": "low"}}


@pytest.mark.parametrize("name", tiny.NAMES)
def test_a_picture_gets_the_small_budget_or_the_least_that_it_can_take(name):
    preprocessing = family(tiny.checkpoint(name)).preprocessing
    small = preprocessing.small_budget
    for size in [(4000, 3000), (320, 180), (30, 900)]:
        tokens = low_detail_plan(preprocessing, size, None).tokens
        assert tokens == plan_within(preprocessing, size, max(small, tokens)).tokens
        assert tokens <= plan_within(preprocessing, size, None).tokens
        if tokens > small:
            with pytest.raises(RequestError, match=f"at least {tokens} tokens"):
                plan_within(preprocessing, size, tokens - 1)


def test_a_smaller_budget_of_the_request_still_holds():
    preprocessing = family(tiny.checkpoint("qwen3-vl")).preprocessing
    assert 4 < low_detail_plan(preprocessing, (4000, 4000), 9).tokens <= 9


def test_it_holds_for_that_picture_alone_and_lets_ten_thumbnails_fit():
    one_view = uncached()._family.preprocessing.tile_tokens
    full = uncached().ask([PICTURE], max_tokens=0).image_tokens
    thumbnails = [tiny.picture(320, 180, seed) for seed in range(10)]
    with serving(load(context=8 * full)) as server:
        usage = server.chat([low(PICTURE), image(data_url(encoded(PICTURE)))]).json()["usage"]
        assert usage["prompt_tokens_details"]["image_tokens"] == one_view + full > 2 * one_view
        assert bits(server.chat(list(map(low, thumbnails)))) == expected(thumbnails, image_max_tokens=one_view)
        overflow = server.chat([image(data_url(encoded(pixels))) for pixels in thumbnails])
        assert refusal(overflow)["type"] == "exceed_context_size_error"

"""Clips as phones, cameras and browsers save them, and files to refuse."""

import io
import os
import signal
import socket
import struct
import threading
from fractions import Fraction

import numpy as np
import pytest
import tiny
from PIL import Image
from tiny.clips import LOSSLESS, av, encode, moving, number_of, numbered

from visum import ImageError, RequestError
from visum.media import clip as clip_module
from visum.media.clip import Clip
from visum.media.images import read_image
from visum.media.video import Video, duration, is_video, open_video

X264 = {"g": "15", "bf": "3", "preset": "veryfast", "x264-params": "b-adapt=0:scenecut=0"}
OPEN_GOP = X264 | {"x264-params": "b-adapt=0:scenecut=0:open-gop=1"}
X265 = {"preset": "ultrafast", "x265-params": "keyint=15:min-keyint=15:log-level=none:pools=none"}
VP8 = {"codec": "libvpx", "options": {"g": "15", "deadline": "realtime"}}
SAVED_AS = {
    "B-frames": {"options": X264},
    "an open GOP": {"options": OPEN_GOP},
    "no edit list": {"options": X264, "muxer": {"use_editlist": "0"}},
    "fragments": {"options": X264, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "fragments after a first": {"options": X264, "muxer": {"movflags": "frag_keyframe"}},
    "10-bit HEVC": {"container": "mov", "codec": "libx265", "pixels": "yuv420p10le", "options": X265},
    "Matroska": {"container": "matroska", "options": X264},
    "WebM with no duration": {"container": "webm", "muxer": {"live": "1"}, **VP8},
    "MPEG-TS": {"container": "mpegts", "options": OPEN_GOP},
    "a late start": {"container": "matroska", "options": X264, "muxer": {"output_ts_offset": "700"}},
    "MPEG-PS": {"container": "vob", "codec": "mpeg2video", "options": {"g": "15", "bf": "2"}},
    "AVI": {"container": "avi", "codec": "mpeg4", "options": {"g": "15"}},
    "H.264 in AVI": {"container": "avi", "options": X264},
    "WMV": {"container": "asf", "codec": "wmv2"},
    "Motion JPEG": {"container": "avi", "codec": "mjpeg", "pixels": "yuvj420p"},
    "FLV": {"container": "flv", "options": X264},
}


def numbers(source, wanted):
    return [number_of(frame) for frame in Clip(source).frames(wanted)]


@pytest.mark.parametrize("kind", SAVED_AS)
def test_every_container_gives_the_same_frames(kind):
    clip = Clip(encode(numbered(140), Fraction(30000, 1001), **SAVED_AS[kind]))
    assert (clip.timeline.count, clip.timeline.size) == (140, (96, 32))
    assert clip.timeline.rate == pytest.approx(30000 / 1001, abs=0.001)
    for wanted in ([0, 1, 14, 15, 29, 74, 75, 76, 119, 139], [104, 3, 139, 139, 58]):
        assert [number_of(frame) for frame in clip.frames(wanted)] == wanted


def test_an_animated_gif_keeps_its_delays_and_what_earlier_frames_drew():
    pictures, file = [Image.fromarray(frame) for frame in numbered(4)], io.BytesIO()
    pictures[0].save(file, "GIF", save_all=True, append_images=pictures[1:], duration=[100, 100, 500, 100])
    assert duration(file) == pytest.approx(0.8)
    assert numbers(file, range(4)) == [0, 2, 2, 2]
    file = io.BytesIO()
    pictures = [Image.fromarray(frame) for frame in numbered(40)]
    pictures[0].save(file, "GIF", save_all=True, append_images=pictures[1:], duration=100)
    assert numbers(file, [31, 39]) == [31, 39]
    assert "damaged" in refusal(file.getvalue()[:-200])


@pytest.mark.parametrize("saved", [{"options": X264}, {"container": "webm", **VP8}])
def test_with_a_variable_rate_a_frame_is_the_one_on_show_at_its_time(saved):
    times = [*range(0, 2000, 50), *range(2000, 10_000, 400), 10_000, 10_050]
    clip = Clip(encode(numbered(len(times)), 20, times=times, **saved))
    assert clip.timeline.seconds == pytest.approx(10.1, abs=0.4)
    wanted = range(0, len(times), 5)
    on_show = [np.searchsorted(times, float(1000 * number / clip.timeline.rate) + 20, "right") - 1 for number in wanted]
    assert [number_of(frame) for frame in clip.frames(wanted)] == on_show != list(wanted)


@pytest.mark.parametrize("saved", [{"options": X264}, {"options": {"bf": "0"}}, {"container": "webm", **VP8}])
def test_a_long_pause_hides_no_scene(saved):
    clip = Clip(encode(numbered(6), times=[0, 2000, 4000, 6000, 30_000, 59_000], **saved))
    firsts = [clip.frames_between(start, start + 1)[0] for start in (1, 2, 5, 6, 29, 31)]
    assert [number_of(frame) for frame in clip.frames(firsts)] == [0, 1, 2, 3, 3, 4]
    assert duration(encode(numbered(32), times=[*range(0, 3000, 100), 10_000, 30_000], **saved)) > 30
    steady = Clip(encode(numbered(9), Fraction(1, 2), **saved)).timeline
    assert (steady.count, steady.rate) == (9, 0.5)


def test_frames_that_an_edit_list_hides_stay_hidden():
    trimmed = encode(numbered(60), 10, options=X264, times=range(-700, 5300, 100))
    assert duration(trimmed) == pytest.approx(5.3)
    assert numbers(trimmed, [0, 20, 52]) == [7, 27, 59]


def test_only_the_frames_near_those_wanted_are_read():
    class Counting(io.BytesIO):
        total = 0

        def read(self, count=-1):
            self.total += len(content := super().read(count))
            return content

    frames = [tiny.noise(64, 64 + number % 2)[:64] for number in range(2)] * 400
    file = Counting(encode(frames, 10, **LOSSLESS))
    clip = Clip(file)
    file.total = 0  # it was hashed
    assert np.array_equal(list(clip.frames([401, 798])), [frames[401], frames[798]])
    assert file.total < len(file.getvalue()) / 3


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_rotation_and_flips_by_metadata(turns, mirrored):
    frames = moving(2, 50, 30)
    clip = Clip(encode(frames, tag=lambda stream: stream.set_display_rotation(90 * turns, hflip=mirrored), **LOSSLESS))
    upright = np.rot90(frames[1], turns)[:, :: -1 if mirrored else 1]
    assert clip.timeline.size == upright.shape[1::-1]
    assert np.array_equal(*clip.frames([1]), upright)


def test_pixels_become_square_and_a_change_of_size_is_undone():
    def anamorphic(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    [frame] = Clip(encode(numbered(6), tag=anamorphic)).frames([5])
    assert (frame.shape, number_of(frame)) == ((32, 128, 3), 5)
    large = [frame.repeat(2, 0).repeat(2, 1) for frame in numbered(20)[10:]]
    parts = (numbered(10), range(1000, 2000, 100)), (large, range(2000, 3000, 100))
    first, second = (encode(frames, container="mpegts", times=times, options={"bf": "0"}) for frames, times in parts)
    frames = list(Clip(first + second).frames([4, 9, 10, 19]))
    assert [(frame.shape, number_of(frame)) for frame in frames] == [((32, 96, 3), n) for n in (4, 9, 10, 19)]
    assert "run backwards" in refusal(second + first)


def flat(luma, blue, red, bits=8, **tags):
    """The colour that a clip of one plain YUV colour is read as."""
    frame = av.VideoFrame(64, 64, "yuv420p" if bits == 8 else "yuv420p10le")
    for plane, value in zip(frame.planes, (luma, blue, red), strict=True):
        plane.update(np.full(plane.buffer_size // (1 + (bits > 8)), round(value), "u1" if bits == 8 else "<u2"))

    def tag(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
            setattr(frame, name, value)

    [pixels] = Clip(encode([frame], pixels=frame.format.name, options={"qp": "0"}, tag=tag)).frames([0])
    return pixels[32, 32].astype(int)


def to_yuv(rgb, red_share, blue_share, full=False):
    """ITU-R's definition, from values of 0 to 1 to 8-bit codes."""
    luma = np.dot(rgb, [red_share, 1 - red_share - blue_share, blue_share])
    blue, red = (rgb[2] - luma) / (2 - 2 * blue_share), (rgb[0] - luma) / (2 - 2 * red_share)
    (low, span), swing = ((0, 255), 255) if full else ((16, 219), 224)
    return np.array([low + span * luma, 128 + swing * blue, 128 + swing * red])


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("matrix", "shares"), [(1, (0.2126, 0.0722)), (6, (0.299, 0.114))])
def test_the_colour_matrix_and_range_are_the_files(matrix, shares, full):
    colour = np.array([200, 40, 90])
    assert abs(flat(*to_yuv(colour / 255, *shares, full), colorspace=matrix, color_range=1 + full) - colour).max() <= 3


@pytest.mark.parametrize(("transfer", "white", "grey"), [(16, 0.58, 0.38), (18, 0.75, 0.38)], ids=["PQ", "HLG"])
def test_hdr_is_not_washed_out(transfer, white, grey):
    """The signal levels of diffuse white and of an 18% grey card are those of ITU-R BT.2408."""

    def shown(*signal):
        codes = 4 * to_yuv(np.array(signal), 0.2627, 0.0593)
        return flat(*codes, 10, colorspace=9, color_primaries=9, color_trc=transfer, color_range=1)

    assert shown(white, white, white).min() > 240
    assert abs(shown(grey, grey, grey) - 100).max() <= 3  # 26 nits, of 203
    red, green, _ = shown(0.9 * white, 0.55 * white, 0.4 * white)
    assert red - green > 1.5 * 255 * (0.9 - 0.55) * white  # far more than the signal shows


def with_sound(cover=False, film=False, container="matroska"):
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        sound = output.add_stream("aac", rate=8000, layout="mono")
        pictures = []
        for codec, frames in [("png", moving(1, 200, 200))] * cover + [("libx264rgb", numbered(10))] * film:
            stream = output.add_stream(codec, rate=10)
            stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], "rgb24"
            if codec == "png":
                stream.disposition = av.stream.Disposition.attached_pic
            pictures.append((stream, frames))
        for stream, frames in pictures:
            for frame in [*(av.VideoFrame.from_ndarray(frame, format="rgb24") for frame in frames), None]:
                output.mux(stream.encode(frame))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 32000), np.float32), "fltp", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        output.mux([*sound.encode(silence), *sound.encode()])
    return file.getvalue()


def test_sound_and_cover_art_are_passed_over():
    film = with_sound(cover=True, film=True, container="mp4")
    assert (duration(film), numbers(film, [9])) == (1, [9])
    assert duration(with_sound(film=True)) == 1
    assert "only audio" in refusal(with_sound())
    assert "only audio" in refusal(with_sound(cover=True, container="mp4"))


def refusal(content):
    with pytest.raises(ImageError, match=r"^holiday\.mp4 ") as caught:
        clip = Clip(content, "holiday.mp4")
        list(clip.frames(range(clip.timeline.count)))
    return str(caught.value)


@pytest.mark.parametrize("kind", ["B-frames", "fragments", "10-bit HEVC", "Matroska", "WebM with no duration", "AVI"])
def test_a_damaged_file_is_named_and_its_worker_goes_on(kind, monkeypatch):
    monkeypatch.setattr("visum.media.worker._RETIRING_SECONDS", np.inf)
    whole = encode(moving(30, 96, 64), **SAVED_AS[kind])
    tenth, [last] = len(whole) // 10, Clip(whole).frames([29])
    monkeypatch.setattr("visum.media.worker.Worker", None)
    assert "damaged" in refusal(whole[: 6 * tenth])
    assert "damaged" in refusal(whole[: 6 * tenth] + bytes(2 * tenth) + whole[8 * tenth :])
    assert np.array_equal(*Clip(whole).frames([29]), last)


def test_an_mp4_that_is_cut_after_its_index_is_refused_at_once(tmp_path):
    path, content = tmp_path / "a.mp4", io.BytesIO(encode(moving(30, 96, 64)))
    with av.open(content) as source, av.open(path, "w", options={"movflags": "faststart"}) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            output.mux(packet)
    with pytest.raises(ImageError, match="past its end"):
        duration(path.read_bytes()[:-10])


def test_other_files_are_told_apart(tmp_path):
    Image.fromarray(tiny.picture(9, 9)).save(tmp_path / "still.mp4", "PNG")
    files = {"CLIP.JPG": encode(numbered(3)), "camera.MTS": encode(numbered(30), container="mpegts")}
    files |= {"broken.MP4": b"no video", "script.ts": b"let free = 1", "notes.txt": b"The free one"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert {path.name for path in tmp_path.iterdir() if is_video(path)} == {"CLIP.JPG", "camera.MTS", "broken.MP4"}
    assert numbers(tmp_path / "CLIP.JPG", [2]) == [2]
    with pytest.raises(ImageError, match=r"CLIP\.JPG is a video.*--video"):
        read_image(tmp_path / "CLIP.JPG")
    assert "--image" in refusal((tmp_path / "still.mp4").read_bytes())
    assert "empty" in refusal(b"")
    assert "not in a format" in refusal(b"no video")
    assert "type ndarray" in refusal(np.zeros((2, 9, 9, 3)))
    assert "as text" in refusal(io.StringIO("text"))


def test_a_file_makes_the_decoder_open_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(clip_module, "_WORKERS", workers := clip_module.Workers("visum.media.video_worker"))
    (other := tmp_path / "other.ts").write_bytes(encode(numbered(10), container="mpegts"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/other.ts"
        lists = [f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{path}\n#EXT-X-ENDLIST\n" for path in (other, url)]
        lists += ["ffconcat version 1.0\nfile other.ts\n"]
        lists += [f'<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><BaseURL>{url}</BaseURL></MPD>']
        assert all("playlist" in refusal(text.encode()) for text in lists)
        monkeypatch.setattr(clip_module, "_check_format", lambda stream, name: None)  # that is only for the message
        assert all("not in a format" in refusal(text.encode()) for text in lists)
        with pytest.raises(ImageError, match="is a URL"):
            Clip(url)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    workers.stop_idle()
    Image.fromarray(tiny.picture(9, 9)).save("frame1.png")
    with pytest.raises(ImageError, match="does not exist"):
        Clip("frame%d.png")


def test_a_reference_movie_does_not_reach_the_file_that_it_names(tmp_path):
    """QuickTime's alias record says that the frames are in the file beside it."""
    content = encode(numbered(5), container="mov")
    (tmp_path / "other.mov").write_bytes(content)
    path = b"disk:folder:other.mov\0"
    alias = bytes(10) + b"\4disk".ljust(28, b"\0") + bytes(12) + b"\11other.mov".ljust(64, b"\0") + bytes(16)
    alias += struct.pack(">hh16xhh", 1, 1, 2, len(path)) + path + struct.pack(">hh", -1, 0)
    entry, place = struct.pack(">I4sI", 12 + len(alias), b"alis", 0) + alias, content.rindex(b"dref") + 12
    movie = bytearray(content[:place] + entry + content[place + 12 :])
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        start = content.rindex(box) - 4
        struct.pack_into(">I", movie, start, struct.unpack_from(">I", content, start)[0] + len(alias))
    (tmp_path / "movie.mov").write_bytes(movie)
    with av.open(str(tmp_path / "movie.mov"), options={"enable_drefs": "1"}) as following:
        assert len(list(following.decode(video=0))) == 5
    with pytest.raises(ImageError, match=r"movie\.mov is truncated or damaged"):
        duration(tmp_path / "movie.mov")


def test_frames_past_8k_are_refused_before_any_is_decoded():
    content = bytearray(encode(numbered(2), container="avi", codec="rawvideo"))
    header = content.index(b"strf") + 12
    content[header : header + 8] = np.array([9000, 5000], "<i4").tobytes()
    assert "9000x5000" in refusal(content)


@pytest.mark.skipif(os.name == "nt", reason="signals")
def test_a_decoder_that_crashes_or_stalls_takes_only_its_request_with_it():
    content = encode(numbered(9))

    def midway(clip, action):
        next(frames := clip.frames([0, 8]))
        os.kill(next(iter(clip._workers))._process.pid, action)
        return frames

    with pytest.raises(ImageError, match="crashes FFmpeg"):
        next(midway(Clip(content), signal.SIGSEGV))
    frames = midway(clip := Clip(content), signal.SIGSTOP)
    threading.Timer(0.05, clip.abort).start()
    with pytest.raises(ImageError, match="was stopped"):
        next(frames)
    frames = midway(Clip(content), signal.SIGSTOP)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        next(frames)
    assert numbers(content, [8]) == [8]


def test_sources_and_their_changes(tmp_path):
    (path := tmp_path / "a.mp4").write_bytes(content := encode(numbered(5)))
    reader, writer = os.pipe()
    os.write(writer, content)
    os.close(writer)
    with path.open("rb") as file, os.fdopen(reader, "rb") as pipe:
        assert [duration(source) for source in (str(path), file, pipe, memoryview(content))] == [0.5] * 4
        assert not file.closed
    _, clip = open_video(Video(path))
    path.write_bytes(encode(numbered(20)))
    assert duration(path) == 2
    with pytest.raises(ImageError, match="has changed"):
        list(clip.frames([0]))


def test_a_stretch_holds_the_frames_that_begin_in_it():
    clip = Clip(encode(numbered(30)))
    expected = {
        (None, None): (0, 30),
        (0.3, 0.7): (3, 7),
        (0.31, 99): (4, 30),
        (0.31, 0.32): (3, 4),
        (2.95, 3): (29, 30),
    }
    assert {times: clip.frames_between(*times) for times in expected} == {t: range(*e) for t, e in expected.items()}
    with pytest.raises(RequestError, match="lasts 3 s"):
        clip.frames_between(3, None)


@pytest.mark.parametrize(
    "bad",
    [{"fps": 0}, {"fps": "2"}, {"max_frames": 2.5}, {"max_frames": True}, {"start": -1}, {"end": np.nan}, {"end": 0}],
)
def test_bad_settings_are_named(bad):
    with pytest.raises(RequestError, match=next(iter(bad))):
        Video("a.mp4", **bad)


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(clip_module, "find_spec", lambda name: None)
    assert "pip install '.[video]'" in refusal(encode(numbered(1)))

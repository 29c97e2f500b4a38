"""The flags of llama.cpp that visum does not have: those that can be passed over, and those that cannot."""

import os
import re
from collections import deque

# They tune llama.cpp's speed, memory or logs, or a feature that is refused below when it is switched on.
_SWITCHES = """
    --jinja --no-jinja --warmup --no-warmup --mmproj-offload --no-mmproj-offload --mmproj-auto --mlock --mmap
    --no-mmap -dio --direct-io -ndio --no-direct-io -kvo --kv-offload -nkvo --no-kv-offload --repack -nr --no-repack
    --no-host --op-offload --no-op-offload -cmoe --cpu-moe --swa-full --check-tensors --perf --no-perf -bs
    --backend-sampling -v --verbose --log-verbose --verbose-prompt --log-disable --log-prefix --no-log-prefix
    --log-timestamps --no-log-timestamps --no-log-jsonl --no-display-prompt --simple-io -cb --cont-batching
    --no-context-shift -kvu --kv-unified -st --single-turn --show-timings --no-show-timings
"""
_WITH_VALUE = """
    -ngl --gpu-layers --n-gpu-layers -b --batch-size -ub --ubatch-size -tb --threads-batch -C --cpu-mask -Cr
    --cpu-range --cpu-strict --prio --poll -Cb --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict-batch
    --prio-batch --poll-batch --keep -ctk --cache-type-k -ctv --cache-type-v -dt --defrag-thold -np --parallel --rpc
    -lm --load-mode -lzm --lazy-mode --numa -ot --override-tensor -ncmoe --n-cpu-moe --moe-cache-mib
    --moe-cache-cpu-share -ncffn --n-cpu-ffn -sm --split-mode -ts --tensor-split -mg --main-gpu -fitt --fit-target
    -fitc --fit-ctx -mmdev --mmproj-device --log-file -lv --verbosity --log-verbosity -ctkd --cache-type-k-draft
    --spec-draft-type-k -ctvd --cache-type-v-draft --spec-draft-type-v --xtc-threshold --dry-base
    --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker --adaptive-decay --dynatemp-exp --mirostat-lr
    --mirostat-ent --video-fps --video-timestamp-interval --video-ffmpeg-dir
"""
_WITH_OPTIONAL_STATE = "-fa --flash-attn -fit --fit --log-colors -co --color"
_STATES = "on off auto enabled disabled true false 1 0 -1"

# They change the answer, except at these values.
_NEUTRAL: dict[str, tuple[float | str, ...]] = {
    "--top-nsigma --top-n-sigma": (-1, 0),
    "--typical --typical-p --tfs --rope-scale --rope-freq-scale": (1,),
    "--xtc-probability --dry-multiplier --dynatemp-range --mirostat --rope-freq-base --yarn-orig-ctx": (0,),
    "--adaptive-target --yarn-ext-factor --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast": (-1,),
    "--image-min-tokens": (-1, 0),
    "--reasoning-format": ("auto", "deepseek"),
}
_REFUSED = {
    "--samplers --sampler-seq --sampling-seq": "The order is penalties, temperature, top-k, top-p, min-p.",
    "--rope-scaling --override-kv": "The model's own settings are used. Leave it out.",
    "--control-vector --control-vector-scaled --control-vector-layer-range": "Leave it out.",
    "--audio": "visum takes no audio. Give a transcript as text.",
    "--reasoning-preserve --no-reasoning-preserve": "Give the template's own variable with --chat-template-kwargs.",
    "--reasoning-budget-message": "The budget only closes the reasoning. Leave it out.",
    "--video": "Use `visum run`, `visum chat` or `visum batch`.",
    "--no-mmproj --no-mmproj-auto": "The projector is always loaded. Leave it out.",
    "-mu --model-url -mmu --mmproj-url -dr --docker-repo": "Download the files, and name them with -m and --mmproj.",
    "-hff --hf-file": "Choose the file by its type: -hf USER/REPO:QUANT.",
    "--ple --shard": "Name a split model's first file with -m.",
    "-bf --binary-file": "Give a UTF-8 file with -f.",
    "--log-jsonl": "Use --json.",
    "-cnv --conversation -i --interactive -if --interactive-first": "Use `visum chat`.",
    "-no-cnv --no-conversation": "Use --raw to skip the chat template.",
    "-r --reverse-prompt": "Use --stop.",
    "--context-shift": "Nothing is dropped from a full context. Raise -c.",
    "--completion-bash": "Use `visum completion bash`.",
    "-cl --cache-list": "Use `hf cache ls`.",
    "--list-devices": "Use `visum info`.",
}


def take_flag(flag: str, following: deque[str]) -> str | None:
    """Remove the flag's value from the words that follow it. Returns what is wrong, if the command cannot run."""
    neutral = next((values for flags, values in _NEUTRAL.items() if flag in flags.split()), None)
    if flag in _WITH_OPTIONAL_STATE.split():
        if following and following[0] in _STATES.split():
            following.popleft()
    elif flag == "--offline":
        os.environ["HF_HUB_OFFLINE"] = "1"
    elif neutral or flag in (*_WITH_VALUE.split(), "-hft", "--hf-token"):
        if not following or re.match(r"--|-[A-Za-z]", following[0]):
            return f"argument {flag}: expected one argument"
        value = following.popleft()
        if flag in ("-hft", "--hf-token"):
            os.environ["HF_TOKEN"] = value
        elif neutral and _number(value) not in neutral:
            return f"{flag} {value} would change the answer, and visum does not support it. Leave it out."
    elif flag not in _SWITCHES.split():
        remedy = next((remedy for flags, remedy in _REFUSED.items() if flag in flags.split()), None)
        return f"llama.cpp's {flag} is not supported. {remedy}" if remedy else f"there is no flag {flag}. See --help."
    return None


def _number(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text

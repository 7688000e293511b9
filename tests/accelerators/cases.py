"""Which programs are checked. Every family, objective and generation of chip appears, in as few cases as do.

Kernel counts are written out from each model's layers, and not taken from the code that they check.
"""

from typing import NamedTuple


def splash(forward, backward=0):
    return {"splash_fwd": forward} | ({"splash_dq": backward, "splash_dkv": backward} if backward else {})


def cudnn(forward, backward=0):
    return {"cudnn_forward": forward} | ({"cudnn_backward": backward} if backward else {})


def lora_on_experts(layers, recomputed=0):
    """Each of a layer's two stacks of matrices takes three products forward (itself, and LoRA's factors) and
    three back, and two outer products for the factors' gradients. Recomputing a stack takes two: LoRA's
    first product is kept."""
    return {"gmm": layers * (2 * 6 + recomputed), "tgmm": layers * 2 * 2}


class Case(NamedTuple):
    model: str
    target: str
    settings: str  # config keys, over LoRA at rank 16 and rows of 2,048 tokens
    kernels: dict[str, int]  # how often each runs

    def __str__(self):
        return f"{self.model}-{self.target}"


# The first cases of each kind leave the layout to `auto`. The rest set what they are there to cover.
_GRPO = "train.objective=grpo grpo.rewards=[number_match] grpo.max_new_tokens=640 data.seq_len=1152"
_DISTILL = "train.objective=distill distill.teacher=qwen3-8b"
_MUON = "optimizer.name=muon"
_FSDP = "mesh.fsdp=-1 train.per_device_batch_size=1"
_KEEPING = f"{_FSDP} model.remat=attention"
_RECOMPUTING = f"{_FSDP} model.remat=full"
_THREE_AXES = f"{_KEEPING} mesh.data=2 mesh.tensor=2 train.batch_size=16 data.seq_len=1024"
TRAINING = [
    Case("llama-3.1-8b", "v6e:2x4", "", splash(32, 32)),
    Case("qwen3-30b-a3b", "v5e:2x4", "mesh.expert=2", splash(48, 48) | lora_on_experts(48)),
    Case("qwen3.5-27b", "v5p:2x2x1", "", splash(16, 16)),
    Case("llama-3.1-70b", "v5p:2x2x4", f"{_RECOMPUTING} lora=null", splash(2 * 80, 80)),
    Case("gemma-2b", "v4:2x2x1", f"{_KEEPING} train.objective=dpo", splash(2 * 18, 18)),
    Case("gemma-2-27b", "tpu7x:2x2x1", f"{_KEEPING} mesh.context=4 data.seq_len=20000", splash(46, 46)),
    Case("gemma-3-1b", "v5e:2x2", f"{_KEEPING} {_GRPO} grpo.beta=0.1", splash(2 * 26, 26)),
    Case("gemma-4-26b-a4b", "v6e:2x4", _KEEPING, splash(30, 30) | lora_on_experts(30, recomputed=4)),
    Case("mistral-7b-v0.3", "v5e:2x2", f"{_KEEPING} model.quantize=nf4 train.objective=orpo", splash(32, 32)),
    Case(
        "granite-3.3-8b",
        "v4:2x2x2",
        _THREE_AXES,
        splash(4 * 40, 4 * 40),
    ),
    Case("phi-4", "tpu7x:2x2x1", f"{_KEEPING} model.precision=float32", splash(40, 40)),
    Case("gpt-oss-20b", "v5p:2x2x1", _KEEPING, splash(24, 24) | lora_on_experts(24, recomputed=2)),
    Case("llama-3.1-8b", "v5p:2x2x1", f"{_KEEPING} train.objective=kto", splash(4 * 32, 32)),
    Case("qwen3-8b", "v6e:2x4", f"{_KEEPING} {_MUON} lora.dora=true mesh.tensor=2", splash(36, 36)),
    Case("qwen4", "v6e:2x4", _KEEPING, splash(10, 10)),
    Case("qwen4-moe", "b200:8", f"{_KEEPING} data.seq_len=4096", cudnn(4 * 10, 4 * 10)),  # past the budget
    Case("qwen3-8b", "h100:8", "lora=null", cudnn(36, 36)),
    Case("mistral-7b-v0.3", "h100:8", f"{_KEEPING} {_MUON} lora=null mesh.tensor=2", cudnn(32, 32)),
    Case("gpt-oss-20b", "h100:8", "", cudnn(24, 24)),
    Case("gemma-2-9b", "h100:8", "", {}),  # cuDNN has no soft cap
    Case("gemma-4-31b", "b200:8", _KEEPING, {}),  # nor heads of 512
    Case("qwen3.5-35b-a3b", "a100:8", _KEEPING, {}),  # nor, before Hopper, heads of 256
    Case("smollm3-3b", "t4:2", f"{_KEEPING} model.quantize=int8", {}),  # and it needs Ampere
    Case("mixtral-8x7b", "h200:8", f"{_RECOMPUTING} train.objective=simpo", cudnn(2 * 3 * 32, 3 * 32)),
    Case("olmo-3-7b", "a100:4", f"{_KEEPING} mesh.data=4 train.batch_size=16", cudnn(4 * 32, 4 * 32)),
    Case("ministral-3-8b", "b200:4", f"{_KEEPING} mesh.context=2 data.seq_len=4096", cudnn(3 * 34, 3 * 34)),
    Case("granite-3.1-3b-a800m", "l4:2", f"{_KEEPING} {_GRPO}", cudnn(32, 32)),
    Case(
        "qwen2.5-0.5b",
        "a100:2",
        f"{_KEEPING} {_DISTILL}",
        cudnn(24 + 36, 24),
    ),
]

# A prefill's kernels, of which decoding runs the experts' alone: it attends to its cache in XLA. Experts on
# four or eight devices are exchanged in two rounds, and both are counted.
GENERATION = [
    Case("llama-3.1-70b", "v5p:2x2x2", "", splash(80)),
    Case("gemma-2-27b", "v6e:2x2", "", splash(46)),
    Case("qwen3.5-27b", "v4:2x2x1", "", splash(16)),
    Case("qwen3-8b", "v5e:2x4", "lora=null", splash(36)),
    Case("gemma-2b", "v5e:2x2", "lora.dora=true", splash(18)),
    Case("gemma-4-31b", "tpu7x:2x2x1", "", splash(60)),
    Case("mixtral-8x7b", "v6e:2x4", "", splash(32) | {"gmm": 2 * 6 * 32}),
    Case("gpt-oss-20b", "v5e:2x2", "", splash(24) | {"gmm": 2 * 6 * 24}),
    Case("qwen3.5-35b-a3b", "v5p:2x2x1", "", splash(10) | {"gmm": 2 * 6 * 40}),
    Case("olmo-3-7b", "v4:2x2x1", "model.quantize=int8", splash(32)),
    Case("smollm3-3b", "v6e:2x2", "", splash(36)),
    Case("qwen4", "v5p:2x2x1", "", splash(10)),
    Case("qwen4-moe", "b200:4", "", cudnn(10)),
    Case("qwen3-30b-a3b", "h100:4", "", cudnn(48)),
    Case("gemma-4-26b-a4b", "a100:4", "", {}),
    Case("mistral-7b-v0.3", "a100:2", "model.quantize=nf4", cudnn(32)),
    Case("ministral-3-8b", "b200:2", "", cudnn(34)),
    Case("phi-4", "h100:4", "", cudnn(40)),
    Case("granite-3.3-8b", "l4:4", "", cudnn(40)),
    Case("granite-3.1-3b-a800m", "h100:2", "", cudnn(32)),
    Case("gemma-3-1b", "h100:1", "", cudnn(26)),
    Case("qwen2.5-0.5b", "t4:2", "", {}),
]

# The pass that appends chunks to kept caches: recurrent state, sinks and experts, and two split axes.
CONTINUING = [
    Case("qwen3.5-27b", "v4:2x2x1", "", {}),
    Case("gpt-oss-20b", "v5e:2x2", "", {"gmm": 2 * 6 * 24}),
    Case("gemma-4-31b", "h100:4", "", {}),
    Case("llama-3.1-70b", "v5p:2x2x4", "", {}),
]

# A judge's forward pass, on the run's first mesh.
JUDGING = [
    Case("qwen3-8b", "v6e:2x2", "model.quantize=nf4", splash(36)),
    Case("llama-3.1-8b", "h100:2", "", cudnn(32)),
]

# Models of SEEING. A tower has 27 layers, and a trained one always recomputes them.
_PROJECTOR, _TOWER = (f"{_KEEPING} model.train_vision={stages}" for stages in ("projector", "all"))
TRAINED_TOWERS = [
    Case("idefics3-8b", "v5e:2x2", f"{_PROJECTOR} train.objective=dpo", splash(2 * 32, 32)),
    Case("gemma-3", "v6e:2x2", f"{_TOWER} lora=null", splash(26 + 2 * 27, 26 + 27)),
    Case("idefics3-8b", "h100:2", f"{_TOWER} data.seq_len=512", cudnn(32 + 2 * 27, 32 + 27)),
    Case("qwen3.5-27b", "v5p:2x2x1", f"{_TOWER} data.seq_len=1024", splash(16 + 2 * 27, 16 + 27)),
    Case("gemma-4-26b-a4b", "a100:4", f"{_TOWER} data.seq_len=512", {}),
    # The text is two blocks that see each other. The tower has 32, each of which sees two on either side.
    Case("gemma-3", "h100:2", f"{_TOWER} data.seq_len=4096", cudnn(4 * 26 + 2 * 154 * 27, 4 * 26 + 154 * 27)),
]
FROZEN_TOWERS = [
    Case("qwen3.5-27b", "v5p:2x2x1", _FSDP, splash(27)),
    Case("gemma-4-26b-a4b", "v6e:2x2", _FSDP, splash(27)),
    Case("idefics3-8b", "h100:2", _FSDP, cudnn(27)),
]
IMAGE_PREFILLS = [
    Case("gemma-3", "v5e:2x2", _FSDP, splash(26)),
    Case("qwen3.5-27b", "v5p:2x2x1", _FSDP, splash(16)),
    Case("idefics3-8b", "h100:2", _FSDP, cudnn(32)),
]

# Rows so long that their square dwarfs every weight. Each way of attending appears on each platform.
LONG_ROW = 23 * 2048  # whole blocks of every kernel, with a factor that none of these models' sizes has
LONG = [
    ("llama-3.1-8b", "v6e:2x2"),
    ("gemma-2-9b", "v5e:2x2"),
    ("qwen3.5-27b", "v5p:2x2x1"),
    ("qwen4", "v5p:2x2x1"),
    ("llama-3.1-8b", "h100:2"),
    ("qwen4", "h100:2"),
    ("gpt-oss-20b", "b200:2"),
    ("gemma-2-9b", "a100:2"),
]

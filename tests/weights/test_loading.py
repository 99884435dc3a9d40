"""What a rank holds and reads while a model is built: a mixture's experts, a random start, and a base's digests."""

import json
import os

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

import accel
from accel.checkpoint.tensors import TensorInfo, read_whole
from accel.common.ranks import Ranks
from accel.common.storage import cache
from accel.models.huggingface.deferred import DeferredDraws
from accel.models.huggingface.model import HuggingfaceModel
from tests.groups import RankGroup
from tests.models import tuning
from tests.models.tiny_folders import saved
from tests.support import BACKENDS

on_two = RankGroup(2)

WIDE = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
MIXTURE = WIDE | {"vocab_size": 160, "intermediate_size": 96, "num_local_experts": 4, "pad_token_id": 150}
EXAMPLE = {"tokens": torch.tensor([[5, 6, 7]] * 2), "labels": torch.tensor([[6, 7, 8]] * 2)}


class Noting(accel.DdpAccelerator):
    """Notes the weights that it is handed before they have values."""

    def __init__(self):
        super().__init__()
        self.unread = set()

    def adopt_unread(self, parameter, fetch):
        assert parameter.untyped_storage().nbytes() == parameter.itemsize
        self.unread.add(parameter)
        super().adopt_unread(parameter, fetch)


def random_mixture(folder, accelerator, seed=0, **options):
    torch.manual_seed(seed)
    return HuggingfaceModel(str(folder), "causal_lm", pretrained=False, ddp_accelerator=accelerator, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_are_not_put_together_before_the_backend_asks(tmp_path, dtype):
    original = hf.MixtralForCausalLM(hf.MixtralConfig(**MIXTURE)).to(dtype)
    original.save_pretrained(tmp_path)
    accelerator = Noting()
    model = HuggingfaceModel(str(tmp_path), "causal_lm", ddp_accelerator=accelerator).pretrained
    assert accelerator.unread == {weight for name, weight in model.named_parameters() if ".experts." in name}
    torch.testing.assert_close(model.state_dict(), original.float().state_dict(), rtol=0, atol=0)


def test_dora_starts_from_the_norms_of_unread_weights(tmp_path):
    hf.MixtralConfig(**MIXTURE).save_pretrained(tmp_path)
    model = random_mixture(tmp_path, None, lora={"use_dora": True, "target_modules": ["q_proj"]})
    layer = model.pretrained.model.layers[1].self_attn.q_proj
    torch.testing.assert_close(layer.lora_magnitude_vector["default"].weight, layer.base_layer.weight.norm(dim=1))


def test_a_random_start_has_the_distributions_of_transformers(tmp_path):
    config = hf.MixtralConfig(**MIXTURE, initializer_range=0.3)
    config.save_pretrained(tmp_path)
    accelerator = Noting()
    model = random_mixture(tmp_path, accelerator).pretrained
    assert accelerator.unread == {weight for weight in model.parameters() if weight.numel() >= 128 * 128}
    for weight, theirs in zip(model.parameters(), hf.MixtralForCausalLM(config).parameters(), strict=True):
        if weight in accelerator.unread:
            levels = torch.tensor([0.05, 0.25, 0.5, 0.75, 0.95])
            torch.testing.assert_close(weight.quantile(levels), theirs.quantile(levels), rtol=0, atol=0.03)
    assert model.model.embed_tokens.weight.any(1).tolist() == [token != 150 for token in range(160)]

    blocks = torch.stack([block for weight in accelerator.unread for block in weight.view(-1).split(4096)])
    assert (blocks.corrcoef() - torch.eye(len(blocks))).abs().max() < 0.1
    assert not torch.equal(model.lm_head.weight, random_mixture(tmp_path, None, seed=1).pretrained.lm_head.weight)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.shifted = nn.Parameter(torch.rand(200, 100))
        self.shifted.data.mul_(2).sub_(5)
        self.ones = nn.Parameter(torch.ones(200, 100))
        self.orthogonal = nn.Parameter(nn.init.orthogonal_(torch.empty(200, 100)))
        self.truncated = nn.Parameter(nn.init.trunc_normal_(torch.empty(200, 100), a=-0.5, b=0.5))
        self.source = nn.Parameter(torch.randn(200, 100))
        self.copied = nn.Parameter(self.source.detach().clone())
        self.striped = nn.Parameter(torch.zeros(200, 100))
        self.striped.data[:, ::2] = 1
        self.register_buffer("table", torch.ones(200, 100))


def test_any_initialiser_gives_what_it_asks_for():
    with DeferredDraws(0) as deferred:
        model = Awkward()
    unread = deferred.finish(model)
    assert {model.shifted, model.ones} <= unread.keys()
    for parameter, fetch in unread.items():
        parameter.data = read_whole(TensorInfo.of(parameter), fetch)
        assert torch.equal(fetch(16000, 17001), parameter.view(-1)[16000:17001])
    assert -5 <= model.shifted.min() < -4.99 and -3.01 < model.shifted.max() <= -3
    torch.testing.assert_close(model.orthogonal.T @ model.orthogonal, torch.eye(100))
    assert 0.49 < model.truncated.abs().max() <= 0.5
    assert torch.equal(model.copied, model.source) and 0.9 < model.copied.std() < 1.1
    assert model.striped.tolist() == [[1, 0] * 50] * 200
    assert (model.ones == 1).all() and (model.table == 1).all()


LAYOUTS = {name: tuning.two_stages_if_pipeline(name) for name in BACKENDS if name not in ("auto", "mesh")}
LAYOUTS["tensor"] = {"type": "mesh", "tensor_parallel": 2}


@on_two.tests({name: {"layout": layout} for name, layout in LAYOUTS.items()})
def test_every_layout_starts_from_the_weights_of_one_process(job, folder, layout):
    torch.manual_seed(0)
    original = hf.MixtralForCausalLM(hf.MixtralConfig(**MIXTURE)).bfloat16()
    if job.rank == 0:
        original.save_pretrained(folder)
    Ranks().barrier()

    def gathered(build):
        supplied = {} if layout == "torch" else {"example_batch": EXAMPLE}
        accelerator = accel.DdpAccelerator.from_config(layout, **supplied)
        return accelerator.wrap_model(build(accelerator))[1].full_state_dict()

    drawn = gathered(lambda accelerator: random_mixture(folder, accelerator, seed=job.rank))  # the first rank's counts
    torch.testing.assert_close(drawn, random_mixture(folder, None).state_dict(), rtol=0, atol=0)
    loaded = gathered(lambda accelerator: HuggingfaceModel(str(folder), "causal_lm", ddp_accelerator=accelerator))
    torch.testing.assert_close(loaded, original.float().state_dict(prefix="pretrained."), rtol=0, atol=0)


@on_two.test
def test_each_file_is_hashed_by_one_rank(job, folder):
    paths = [folder / f"part-{number}" for number in range(4)]
    if job.rank == 0:
        for number, path in enumerate(paths):
            path.write_bytes(os.urandom(1 << 22) + bytes(number))
    Ranks().barrier()
    hashed = []
    digest = cache._digest
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCEL_CACHE_DIR", str(folder / "cache"))
        patch.setattr(cache, "_LEAST_REMEMBERED_BYTES", 0)
        patch.setattr(cache, "_COARSEST_CLOCK_NANOSECONDS", -(10**10))
        patch.setattr(cache, "_digest", lambda file, part: hashed.append(file.name) or digest(file, part))
        digests = cache.file_digests(paths)
    assert sorted(name for names in Ranks().gather(hashed) for name in names) == list(map(str, paths))
    assert digests == {path: cache.hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


# Quantized files.


def quantize(folder, method, states_it=True):
    """Give one weight the form that it has in such a file."""
    tensors = load_file(folder / "model.safetensors")
    name = "model.layers.0.mlp.up_proj.weight"
    dtype, scales = {
        "fp8": (torch.float8_e4m3fn, "_scale_inv"),
        "mxfp4": (torch.uint8, "_scale"),
        "bitsandbytes": (torch.uint8, ".absmax"),
    }[method]
    tensors |= {name: tensors[name].to(dtype), name + scales: torch.ones(1, 1)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if states_it:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": method}}))


@pytest.mark.parametrize("states_it", [True, False], ids=["by_config", "by_tensors"])
@pytest.mark.parametrize("method", ["fp8", "mxfp4", "bitsandbytes"])
def test_quantized_files_are_refused(tmp_path, method, states_it):
    base = saved(tmp_path / "plain", "llama", "causal_lm")
    quantized = saved(tmp_path, "llama", "causal_lm")
    quantize(tmp_path / "model", method, states_it)
    with pytest.raises(accel.ConfigurationError, match="model is quantized"):
        HuggingfaceModel(quantized, "causal_lm")
    with pytest.raises(accel.ConfigurationError, match=r"initial_weights: .*model is quantized"):
        tuning.train(HuggingfaceModel(base, "causal_lm"), "causal_lm", tmp_path / "run", initial_weights=quantized)
    assert not hasattr(
        HuggingfaceModel(quantized, "causal_lm", pretrained=False).pretrained.config, "quantization_config"
    )

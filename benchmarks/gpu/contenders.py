"""Three ways of training a job. Each runs the timed steps, which follow a warm-up, within the context `watch`."""

import gc
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import accel
from accel.common import devices
from accel.data.collation import IGNORED_LABEL
from accel.run.config import Config
from benchmarks.gpu.jobs import LORA, MAX_NORM, RATE, place_in_group


class _Done(BaseException):
    """Ends a run before it writes its weights, as no contender is timed for that."""


class _Window:
    """Opens `watch` when the warm-up has ended, and closes it after the last step."""

    def __init__(self, job, watch):
        self._job = job
        self._watch = watch
        self._open = ExitStack()
        if not job.warm_up_steps:
            self._open.enter_context(watch)

    def after(self, step):
        if step == self._job.warm_up_steps:
            self._open.enter_context(self._watch)
        if step == self._job.warm_up_steps + self._job.timed_steps:
            self._open.close()
            raise _Done


class _AccelCallback(accel.TrainerCallback):
    window = None

    def on_batch(self, trainer, **kwargs):
        self.window.after(trainer.progress.step)


def accel_trainer(job, device, watch, backend="torch", **settings):
    """The real trainer, with its loader and its log, and with no setting but the optimizer."""
    world = accel.init_distributed(device=device.type)
    with tempfile.TemporaryDirectory() as folder, suppress(_Done):
        experiment = Config.load(job.as_config(folder, device, backend, **settings)).parse()
        accelerator = experiment.build_accelerator(world.world_size, world.local_rank, world.device)
        loader = experiment.training_loader(experiment.build_reader(), job.step_rows)
        # The host might not hold a decoder. An encoder has tables of positions, which the stand-in would not fill.
        with devices.HOST if job.task == "sequence_classification" else world.device:
            model = experiment.build_model(loader.reader, accelerator)
        callback = _AccelCallback()
        with_callback = replace(experiment.trainer, callbacks=[callback])
        trainer = accel.GradientDescentTrainer(model, loader, folder, with_callback, ddp_accelerator=accelerator)
        callback.window = _Window(job, watch)
        trainer.train()


def _build(job, device, **options):
    """Trained weights are float32 and frozen ones bfloat16, as in accel."""
    with device:
        dtype = torch.bfloat16 if job.has_lora else torch.float32
        return transformers.AutoModelForCausalLM.from_config(job.config(), dtype=dtype, **options)


def _lora_config():
    import peft

    return peft.LoraConfig(r=LORA["r"], lora_alpha=LORA["alpha"], target_modules="all-linear")


def plain_loop(job, device, watch, sort=False, compile=False):
    """bfloat16 autocast and fused AdamW. Padding is on the right, so the fused attention kernel needs no mask."""
    model = _build(job, device)
    for layer in model.model.layers if compile else []:
        layer.compile()
    if job.has_lora:
        import peft

        model = peft.get_peft_model(model, _lora_config())
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, RATE, fused=True)

    window = _Window(job, watch)
    with suppress(_Done):
        for number, step in enumerate(job.steps(), 1):
            texts = [text for (text,) in step]
            texts = sorted(texts, key=lambda text: len(text[0]) + len(text[1])) if sort else texts
            targets = sum(len(answer) for _, answer in texts)
            for first in range(0, len(texts), job.peer_rows):
                batch = _padded(texts[first : first + job.peer_rows], device)
                with torch.autocast(device.type, torch.bfloat16):
                    loss = model(**batch, num_items_in_batch=targets).loss
                loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
            window.after(number)


def _padded(texts, device):
    """Without the last token's own place, which predicts nothing."""
    tokens = [torch.tensor(prompt + answer[:-1]) for prompt, answer in texts]
    labels = [torch.tensor([IGNORED_LABEL] * (len(prompt) - 1) + answer) for prompt, answer in texts]
    tokens, labels = pad_sequence(tokens, True), pad_sequence(labels, True, IGNORED_LABEL)
    tokens, labels = (tensor.to(device, non_blocking=True) for tensor in (tokens, labels))
    return {"input_ids": tokens, "labels": labels, "shift_labels": labels}


class _TrlCallback(transformers.TrainerCallback):
    def __init__(self, window):
        self._window = window

    def on_step_end(self, args, state, control, **kwargs):
        self._window.after(state.global_step)


def trl_trainer(job, device, watch, strategy="sequential", attention="sdpa", padding_free=False):
    """With its bfloat16 and its own head, without activation checkpointing, on the same steps."""
    import datasets
    import trl

    is_dpo = job.task == "preference"

    class Trainer(trl.DPOTrainer if is_dpo else trl.SFTTrainer):
        def _prepare_dataset(self, dataset, *args, **kwargs):
            return dataset  # it is tokenised already

        def _get_train_sampler(self, train_dataset=None):
            sampler = super()._get_train_sampler(self.train_dataset)
            sampler.shuffle = False
            return sampler

    models = [_build(job, device, attn_implementation=attention)]
    if is_dpo:
        models.append(None if job.has_lora else _build(job, device, attn_implementation=attention).bfloat16())
    with tempfile.TemporaryDirectory() as folder, suppress(_Done):
        options = _trl_options(job, device, folder, job.step_rows)
        options |= {"train_sampling_strategy": strategy, "max_length": None}
        settings = trl.DPOConfig(**options) if is_dpo else trl.SFTConfig(padding_free=padding_free, **options)
        settings._n_gpu = min(settings.n_gpu, 1)  # or it would spread over all of the machine's GPUs
        trainer = Trainer(
            *models,
            args=settings,
            train_dataset=datasets.Dataset.from_list(list(map(_trl_record, job.rows))),
            processing_class=job.tokenizer(),
            peft_config=_lora_config() if job.has_lora else None,
            callbacks=[_TrlCallback(_Window(job, watch))],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def trl_grpo(job, device, watch):
    """With transformers' `generate`, as accel needs no second engine either, and on the same prompts."""
    import datasets
    import trl

    model = _build(job, device, attn_implementation="sdpa")
    model.generation_config.use_cache = model.config.use_cache = True
    with tempfile.TemporaryDirectory() as folder, suppress(_Done):
        options = _trl_options(job, device, folder, job.step_rows * job.samples)
        options |= {"num_generations": job.samples, "max_completion_length": job.new_tokens, "shuffle_dataset": False}
        settings = trl.GRPOConfig(**options)
        settings._n_gpu = min(settings.n_gpu, 1)
        prompts = datasets.Dataset.from_list(job.prompts())
        callbacks = [_TrlCallback(_Window(job, watch))]
        trainer = trl.GRPOTrainer(model, place_in_group, settings, prompts, None, job.tokenizer(), callbacks=callbacks)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def _trl_options(job, device, folder, step_rows):
    return {
        "output_dir": folder,
        "per_device_train_batch_size": job.peer_rows,
        "gradient_accumulation_steps": step_rows // job.peer_rows,
        "optim": "adamw_torch_fused",
        "learning_rate": RATE,
        "max_grad_norm": MAX_NORM,
        "bf16": True,
        "gradient_checkpointing": False,
        "use_cpu": devices.is_host(device),
        "logging_nan_inf_filter": False,  # which reads the device after every microbatch
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def _trl_record(row):
    (prompt, answer), *rejected = row
    if rejected:
        length = 2 * (len(prompt) + max(len(answer), len(rejected[0][1])))
        return {"prompt_ids": prompt, "chosen_ids": answer, "rejected_ids": rejected[0][1], "length": length}
    labels = [IGNORED_LABEL] * len(prompt) + answer
    return {"input_ids": prompt + answer, "labels": labels, "length": len(labels)}


def release(device):
    """Between contenders, which don't fit on one device together, and must not inherit each other's graphs."""
    torch.compiler.reset()
    gc.collect()
    if not devices.is_host(device):
        torch.get_device_module(device).empty_cache()

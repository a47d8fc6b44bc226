import torch
import transformers

import toy

options = toy.arguments("--zero", "--keep", "--lora", "--resume")
needs_use_cpu = options.precision == "bf16" and not options.zero and not torch.cuda.is_available()
use_cpu = "use_cpu" if hasattr(transformers.TrainingArguments, "use_cpu") else "no_cuda"
args = transformers.TrainingArguments(
    options.output_dir,
    max_steps=toy.STEPS,
    warmup_steps=toy.WARMUP,
    learning_rate=toy.RATE,
    per_device_train_batch_size=toy.BATCH,
    max_grad_norm=0.0,
    optim="adamw_torch",
    save_steps=toy.SAVE_EVERY,
    save_total_limit=int(options.keep or 0) or None,
    logging_steps=1,
    report_to=[],
    disable_tqdm=True,
    fp16=options.precision == "fp16",
    bf16=options.precision == "bf16",
    deepspeed=toy.deepspeed_config(options) if options.zero else None,
    **({use_cpu: True} if needs_use_cpu else {}),
)


def language_model_with_lora():
    """A frozen half-precision base, as when a large model is tuned."""
    import peft

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=8, n_positions=2, n_embd=16, n_layer=2, n_head=2, use_cache=False)
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = options.dropout
    dtype = torch.float16 if options.precision == "fp16" else torch.bfloat16
    base = transformers.AutoModelForCausalLM.from_config(config, torch_dtype=dtype)
    base.options = options

    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    forward = base.forward

    def logged(**inputs):
        output = forward(**inputs)
        mean_loss = torch.nn.functional.cross_entropy(output.logits[:, 0].float(), inputs["labels"][:, 1])
        toy.LOG.row["checkpointing"] = base.is_gradient_checkpointing
        toy.LOG.forward(mean_loss, output.logits, inputs["input_ids"], base)
        return output

    base.forward = logged
    return model


class Steps(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        toy.LOG.row.clear()

    def on_step_end(self, args, state, control, **_):
        toy.LOG.write(options.output_dir, state.global_step, partitioned=bool(options.zero))
        control.should_training_stop = state.global_step >= options.stop


data = toy.samples()
if options.lora:
    data = [{"input_ids": sample["input_ids"], "labels": sample["input_ids"]} for sample in data]
    args.remove_unused_columns = False
model = language_model_with_lora() if options.lora else toy.Larger(options)
trainer = transformers.Trainer(model=model, args=args, train_dataset=data, callbacks=[Steps()])
if not options.zero:
    toy.use_fp16_on_cpu(trainer.accelerator)
trainer.train(options.resume)

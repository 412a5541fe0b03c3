# verl's SFT on every GPU, with FSDP and without padding. The arguments are added.
exec torchrun --standalone --local-addr 127.0.0.1 --nproc_per_node gpu -m verl.trainer.sft_trainer \
    model.path={model} data.train_files={data:parquet} trainer.default_local_dir={output} \
    data.train_batch_size=8 data.micro_batch_size_per_gpu=2 data.num_workers=0 \
    trainer.total_epochs=1 'trainer.logger=[console]' "$@"

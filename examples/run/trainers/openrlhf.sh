# OpenRLHF's SFT on every GPU, with ZeRO-2. The arguments are added.
exec torchrun --standalone --local-addr 127.0.0.1 --nproc_per_node gpu -m openrlhf.cli.train_sft \
    --model.model_name_or_path {model} --data.dataset {data} --data.max_len 64 \
    --data.input_key prompt --data.output_key completion --train.batch_size 8 \
    --train.micro_batch_size 2 --train.max_epochs 1 --ckpt.output_dir {output} \
    --ckpt.path {output}/checkpoints "$@"

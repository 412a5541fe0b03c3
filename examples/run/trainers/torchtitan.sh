# torchtitan's pretraining on every GPU. TORCHTITAN is a checkout, and the arguments are added.
cd "${TORCHTITAN:?Set it to a checkout of torchtitan.}" || exit
exec torchrun --standalone --local-addr 127.0.0.1 --nproc_per_node gpu -m torchtitan.train \
    --hf_assets_path {model} --dataloader.dataset_path {data_folder} --dump_folder {output} \
    --training.steps 3 --training.local_batch_size 2 "$@"

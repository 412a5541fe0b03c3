# Megatron-LM's pretraining on every GPU. MEGATRON_LM is a checkout, and the arguments are added.
cd "${MEGATRON_LM:?Set it to a checkout of Megatron-LM.}" || exit
export CUDA_DEVICE_MAX_CONNECTIONS=1
exec torchrun --standalone --local-addr 127.0.0.1 --nproc_per_node gpu pretrain_gpt.py \
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --max-position-embeddings 64 \
    --seq-length 16 --micro-batch-size 2 --global-batch-size 8 --train-iters 3 --lr 1e-3 \
    --tokenizer-type NullTokenizer --vocab-size 2048 --data-path {data:megatron} --split 100,0,0 \
    --eval-iters 0 --eval-interval 100 --num-workers 0 --transformer-impl local \
    --no-gradient-accumulation-fusion --no-persist-layer-norm --no-masked-softmax-fusion \
    --no-rope-fusion "$@"

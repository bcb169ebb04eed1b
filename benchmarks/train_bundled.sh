#!/usr/bin/env bash
# Trains the bundled models and copies them into the package. It also trains the color-only twin of `indoor`.
# Usage: train_bundled.sh NYUV2_DIRECTORY VOC_DIRECTORY OUTPUT_DIRECTORY
set -euo pipefail

scripts=$(dirname "$(realpath "$0")")
nyuv2=$(realpath "$1")
voc=$(realpath "$2")
mkdir -p "$3"
cd "$3" # so that each config.json records its --init as a relative path

# Usage: train_indoor DATA NAME FLAGS...
train_indoor() {
    depthfuse train "$1" --out "$2" --train-split train+val --depth-unit mm --seed 0 "${@:3}"
}

# Boxes and semantic masks, in good light.
flags=(--set mode=live --set tuned_blocks=6 --set restore_color=false --set color_failure_probability=0)
train_indoor "$nyuv2" base "${flags[@]}" --epochs 20 --size 350x266 --set sharpen=false
train_indoor "$nyuv2" pretrained "${flags[@]}" --init ./base --epochs 6 --set learning_rate=5e-3 \
    --set adapter_learning_rate=1e-3

# Instance masks and darkness. Tuning every block also tunes the color restorer.
python "$scripts/nyuv2_instances.py" "$nyuv2" nyuv2

# Usage: train_small REALTIME_NAME FAST_NAME FLAGS...
train_small() {
    local flags=(--set mode=live --set tuned_blocks=12 --set paste_probability=0 "${@:3}")
    train_indoor nyuv2 "$1" "${flags[@]}" --recipe realtime --init ./pretrained --epochs 12 \
        --set color_failure_probability=0.5 --set learning_rate=5e-3
    train_indoor nyuv2 "$2" "${flags[@]}" --init "./$1" --epochs 4 \
        --set color_failure_probability=0.4 --set learning_rate=4e-3 --set adapter_learning_rate=1e-3
}
train_small indoor-realtime indoor
train_small color-only-realtime color-only --depth-source estimated

train_indoor nyuv2 indoor-accurate --recipe accurate --set backbone=facebook/dinov2-base --size 322x238 --epochs 15 \
    --set mode=cached --set views=5 --set paste_probability=0
train_indoor nyuv2 indoor-large --recipe large --size 322x238 --epochs 12 \
    --set mode=cached --set views=3 --set paste_probability=0

python "$scripts/teacher_targets.py" ./indoor-large "$nyuv2" teacher.safetensors
python "$scripts/distill.py" teacher.safetensors nyuv2 --out distilled/indoor-realtime --init ./indoor-realtime \
    --train-split train+val --depth-unit mm --seed 1 --recipe realtime --epochs 8 --set mode=live --set tuned_blocks=12 \
    --set paste_probability=0 --set color_failure_probability=0.5 --set learning_rate=5e-3

depthfuse label "$voc" --out voc2012
depthfuse train voc2012 --out objects --depth-source none --epochs 14 --set tokens=391 --set views=7 \
    --set paste_probability=0.5 --set color_failure_probability=0.1

for name in indoor indoor-accurate indoor-large distilled/indoor-realtime; do
    python "$scripts/bundle_model.py" "$name" --precision int8 --data "NYU Depth v2"
done
python "$scripts/bundle_model.py" objects --precision int8 --data "PASCAL VOC 2012" --terms \
    "Its images are from Flickr, and remain under their owners' terms. Check those before you use these weights commercially."

#!/usr/bin/env bash
# Regenerates the paper's tables and figures: bash run_all.sh [quick | short | paper | tune] [--list]
#
#   OUT     the only folder that results are read from and written to (runs/PROFILE)
#   DATA    where torchvision keeps its data sets (data)
#   CIFAR   an image folder or .npz that stands in for CIFAR-10; the tables carry its name
#   SEEDS   such as "0 1 2"
#   JOBS    runs at once (one per GPU, or else one per core)
#   PYTHON  the interpreter (python3)
#
# --list prints one independent command per line and runs nothing. docs/tables.md has the rest.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
profile=short list=
for word in "$@"; do
  case $word in
    quick | short | paper | tune) profile=$word ;;
    --list) list=--list ;;
    *) echo "error: $word is not quick, short, paper, tune or --list" >&2; exit 1 ;;
  esac
done
: "${OUT:=runs/$profile}" "${DATA:=data}" "${CIFAR:=cifar10}" "${PYTHON:=python3}"

# The shared step size, and each row with its cost in FedAvg rounds and its flags: the winners in results/tune.
# The pathological split takes the runner-up, because at the winner a client's model can blow up in its first steps.
lr=0.1 pathological_lr=0.03
rows="
pFedMe     5.0  pfedme.py     --lr 0.03
FedMTO     2.3  fedmto.py     --weight-lr 10
BaseMTO2   2.3  fedmto.py     --weight-lr 10 --lam 0
FedAvg+FT  2.3  fedmto.py     --weight-lr 0 --lam 0 --score updated
APFL       2.1  apfl.py       --alpha 0.1
BaseMTO1   2.0  fedmto.py     --no-combine
Local      2.0  fedmto.py     --no-combine --lam 0
Per-FedAvg 2.0  perfedavg.py  --inner-lr 0.03
FedRep     1.3  fedrep.py     --head-epochs 1
FedProto   1.3  fedproto.py   --lam 1
FedProx    1.0  fedprox.py    --mu 0.01
FedPer     1.0  fedper.py
FedAvg     1.0  fedavg.py"
# Each method's main knob, and the three values that `tune` tries.
knobs="
FedProx    --mu           0.001 0.01 0.1
FedRep     --head-epochs  1 5 15
Per-FedAvg --inner-lr     0.003 0.01 0.03
pFedMe     --lr           0.003 0.01 0.03
APFL       --alpha        0.1 0.3 0.9
FedProto   --lam          0.1 1 10
FedMTO     --weight-lr    1 10 100"

small="--model small --batch-size 32"
splits="pathological 0.1 0.3 0.5"

# job FOLDER ROW DATASET ROUNDS SECONDS FLAGS: prints an estimate in core-seconds, a tab, and the row's command.
# SECONDS is one FedAvg round on one core. The row's own flags override FLAGS, and $knob overrides both.
job() {
  local folder=$1 name=$2 dataset=$3 rounds=$4 seconds=$5 flags=$6 cost script own
  read -r _ cost script own < <(grep "^$name " <<<"$rows")
  printf '%d\t' $((4 + ${cost/./} * rounds * seconds / 10))
  printf '%q ' "$PYTHON" "$here/$script" --name "$name" --dataset "$dataset" --data-dir "$DATA" --rounds "$rounds" \
    $flags $own ${knob:-} --workers 1 --out "$OUT/$folder"
  echo
}

# grid LABEL DATASET ROUNDS SECONDS FLAGS: every row on every split with every seed. MNIST has no ablation.
grid() {
  for seed in $SEEDS; do for split in $splits; do for name in $(cut -d' ' -f1 <<<"$rows"); do
    [[ $1 == mnist && $name == BaseMTO* ]] && continue
    how="--split dirichlet --beta $split" step=$lr
    [[ $split == pathological ]] && how="--split pathological" step=$pathological_lr
    [[ $profile == paper ]] || how+=" --lr $step"
    job "$1/$split/$name-seed$seed" "$name" "$2" "$3" "$4" "$5 $how --seed $seed"
  done; done; done
}

# trials ROW FLAG VALUES...: the row with each value, scored on validation data.
trials() {
  local name=$1 flag=$2; shift 2
  for seed in $SEEDS; do for value in "$@"; do
    knob="$flag $value" job "$name$flag-$value-seed$seed" "$name" "$CIFAR" 10 7 \
      "$small --lr $lr --beta 0.3 --validate --seed $seed"
  done; done
}

launch() { "$PYTHON" "$here/tools/launch.py" $list --jobs "${JOBS:-0}" --title "$profile, into $OUT"; }

status=0
[[ $profile == paper ]] && : "${SEEDS:=0 1 2}" || : "${SEEDS:=0}"
case $profile in
  quick) splits="pathological 0.1"; grid sample sample 3 1 "$small" | launch || status=$? ;;
  short) { grid cifar10 "$CIFAR" 30 16 "$small"; grid mnist mnist 15 12 "$small"; } | launch || status=$? ;;
  paper) { grid cifar10 "$CIFAR" 200 32 ""; grid mnist mnist 200 22 ""; } | launch || status=$? ;;
  tune)
    { trials FedAvg --lr 0.01 0.03 0.1; trials Local --lr 0.01 0.03 0.1; } | launch || status=$?
    # The second stage needs the first one's winner, so --list shows it only once the first has run.
    if lr=$("$PYTHON" "$here/tools/search.py" "$OUT" --shared-lr); then
      grep . <<<"$knobs" | while read -r line; do trials $line; done | launch || status=$?
    fi ;;
esac
[[ $list || $status == 130 ]] && exit $status
[[ $profile == tune ]] && summary=search.py || summary=report.py
"$PYTHON" "$here/tools/$summary" "$OUT"
exit $status

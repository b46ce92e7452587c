#!/bin/sh
# run.sh INFER [MODEL]: what `make run` does. Answers a prompt with MODEL, or else with a small model
# from Hugging Face, or else, if that cannot be downloaded, with the bundled one.
infer=${1:?usage: run.sh INFER [MODEL]}
model=$2
repository=HuggingFaceTB/SmolLM2-135M-Instruct
bundled=models/bundled.gguf
question='What is the capital of France, and what is it known for?'

# answer PROMPT FLAG...
answer() {
    printf '\n> %s\n\n' "$1" >&2
    exec "$infer" run -p "$@"
}

case $model in
\~/*) model=$HOME/${model#??} ;; # not every shell expands it after MODEL=
esac
[ -z "$model" ] || answer "$question" -m "$model" -n 2048

# info downloads the model and checks it, but runs nothing. Its messages are both shown and kept.
log=$(mktemp) || exit
trap 'rm -f "$log"' EXIT
trap 'exit 130' INT
echo "Looking for $repository, which is downloaded once." >&2
{ "$infer" info -hf $repository 2>&1 >/dev/null && echo 'The model is ready.'; } | tee "$log" >&2
outcome=$(tail -n 1 "$log")
rm -f "$log"

case $outcome in
'The model is ready.') answer "$question" -hf $repository -n 256 --temp 0 ;;
*': cannot reach '* | *': lost the connection '*) cause='There is no network, or the site is down' ;;
*': HTTP '[0-9]* | *': downloads need curl'*) cause='It cannot be downloaded' ;;
*) exit 1 ;;
esac
echo "$cause, so the tiny $bundled runs instead. It only writes fairy tales." >&2
answer 'Tell me a story.' -m $bundled -n 200

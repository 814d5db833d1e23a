#!/bin/sh
# The `setup` service of compose.yaml. It runs on every `up`, and keeps an installed network.
set -eu

figleaf db upgrade

if [ "${SKIN_ONLY:-}" = true ]; then
  echo "SKIN_ONLY is true, so no network is pulled."
  exit
fi

models=$(figleaf models list --json)
case $models in *'"kind": "network"'*)
  echo "A network is installed already."
  exit
  ;;
esac

# Starting without it would allow images that the operator expects a network to block.
figleaf models pull || {
  cat >&2 <<'END'

Figleaf was not started, because its network could not be installed; the cause is above.
Nothing is damaged. Do one of these, then run `docker compose up -d` again:

  - If the hub was only temporarily unavailable: nothing.
  - Name a mirror of the hub in docker/figleaf.env, as HF_ENDPOINT=https://...
  - Get the file another way, and install it:
      docker compose run --rm -v "$PWD/FILE.onnx:/model.onnx:ro" setup figleaf models add /model.onnx
  - Start without a network: add SKIN_ONLY=true to docker/.env. Figleaf then only screens
    for bare skin, and no model blocks anything.
END
  exit 1
}

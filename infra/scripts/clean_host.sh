#!/bin/sh
# Removes a run's container and folder, then trims the caches.
# Arguments: our folder, the run, kilobytes to keep.
set -eu

remove() {
    rm -rf -- "$@" 2>/dev/null || { chmod -R u+rwX -- "$@" && rm -rf -- "$@"; }
}

main() {
    [ -d "$1" ] || return 0
    cd "$1"
    [ ! -e "runs/${2:?}/container/enter" ] || "runs/$2/container/enter" --remove
    remove "runs/$2"
    remove "cache/shards/$2.data" "cache/shards/$2.inputs"
    [ -d cache ] || return 0
    find cache/shards -maxdepth 1 -name '*.gpuflow-partial' -mmin +60 -exec rm -rf {} + 2>/dev/null || true
    # A run touches what it uses, so all that was touched since another run began is spared.
    spared_since=$(find runs -maxdepth 2 -name began -printf '%T@\n' 2>/dev/null | sort -n | head -n 1)
    {
        find cache/shards -maxdepth 1 -type f -printf '%T@ %k %p\n' 2>/dev/null || true
        for folder in cache/shards/*/ cache/envs/* cache/setups/* cache/models/* cache/uv cache/home cache/torchinductor; do
            if [ -d "$folder" ]; then
                echo "$(find "$folder" -maxdepth 0 -printf '%T@') $(du -sk "$folder" | cut -f1) $folder"
            fi
        done
    } | sort -rn | awk -v limit="$3" -v since="$spared_since" '
        { total += $2 } total > limit && (since == "" || $1 < since + 0) { print $3 }
    ' | while read -r oldest; do remove "$oldest"; done
}

main "$@" </dev/null

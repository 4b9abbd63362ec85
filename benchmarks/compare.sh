# compare STUDY FLAGS...: runs `sb3-nesm compare` into the study's folder. Sourced by the other scripts.
compare() {
    local study=$1
    shift
    "${PYTHON:-.venv/bin/python}" -m sb3_nesm compare --first-seed 100 --jobs "${JOBS:-2}" --clock cpu \
        --out "${DATA:-benchmarks/data}/$study" "$@"
}

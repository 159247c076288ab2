# shellcheck shell=bash
# Unpacks the released commit, and sets $released to its folder. .ci/api and .ci/compatible source it.

released_commit=7ace10c40daed67ceea998efc0b5bf75b8d31926

if ! git cat-file -e "$released_commit^{commit}" 2>/dev/null; then
  echo "this clone lacks the released commit, as a shallow one does; get it with either of" >&2
  echo "  git fetch --unshallow" >&2
  echo "  git fetch --depth=1 origin $released_commit" >&2
  exit 1
fi

# The release keeps its folder, since Go's build cache goes by the path.
released=${LOCKSTEP_CI_TOOLS:-$HOME/.cache/lockstep-ci}/release-$released_commit
if [[ ! -e $released/.complete ]]; then
  mkdir -p "$released"
  git archive "$released_commit" | tar -x -C "$released"
  touch "$released/.complete"
fi
released=$(cd "$released" && pwd)

name: samebits
description: Verify a model release against its manifest, or rebuild it bit for bit.

inputs:
  manifest:
    description: Verify the files that this manifest lists. Set either this or `recipe`.
    default: ""
  recipe:
    description: Rebuild this recipe, a path or a shipped name, and compare with the manifest in its directory.
    default: ""
  files:
    description: The location of the published files, a directory or hf://OWNER/REPO[@REV]. Defaults to the manifest's directory.
    default: ""
  deep:
    description: With `manifest`, also re-derive the quantized tensors and re-measure the gates.
    default: "false"

outputs:
  reports:
    description: A directory with report.html, report.md and junit.xml.
    value: ${{ steps.check.outputs.reports }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@6d4fd22b20465ccc0f7354476588e8df7c9ca0e0 # v7.1.0
      with:
        # The latest Python that runs every step: Ray has no build for 3.15.
        python-version: "3.14"
        update-environment: false

    - id: sandbox
      name: Set up the sandbox
      # Both `recipe` and `deep` open untrusted models in llama.cpp. A self-hosted runner is not modified.
      if: >-
        (inputs.recipe != '' || inputs.deep == 'true')
        && runner.os == 'Linux' && runner.environment == 'github-hosted'
      shell: bash
      run: |
        sudo apt-get update -qq
        sudo apt-get install -qq bubblewrap
        sudo sysctl --ignore --write kernel.apparmor_restrict_unprivileged_userns=0

    - id: install
      name: Install samebits from its hash lock
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -I -m venv "$RUNNER_TEMP/samebits"
        "$RUNNER_TEMP/samebits/bin/pip" install --quiet --no-compile --require-hashes --no-deps \
          --only-binary=:all: --requirement "$GITHUB_ACTION_PATH/pinned/locks/samebits.txt"

    - id: check
      name: Check the release
      shell: bash
      env:
        MANIFEST: ${{ inputs.manifest }}
        RECIPE: ${{ inputs.recipe }}
        FILES: ${{ inputs.files }}
        DEEP: ${{ inputs.deep }}
      run: |
        fail() { echo "::error::samebits: $1"; exit 2; }
        reports=$(mktemp -d "$RUNNER_TEMP/samebits-reports.XXXXXX")
        echo "reports=$reports" >>"$GITHUB_OUTPUT"
        options=(--html "$reports/report.html" --markdown "$reports/report.md" --junit "$reports/junit.xml")
        [[ -z $FILES ]] || options+=("--files=$FILES")
        case $DEEP in
          [Tt]rue | TRUE) [[ -z $RECIPE ]] || fail "deep requires manifest, not recipe"; options+=(--deep) ;;
          [Ff]alse | FALSE | "") ;;
          *) fail "deep must be true or false" ;;
        esac
        if [[ -n $MANIFEST && -z $RECIPE ]]; then
          arguments=(verify "${options[@]}" -- "$MANIFEST")
        elif [[ -n $RECIPE && -z $MANIFEST ]]; then
          arguments=(reproduce "${options[@]}" -- "$RECIPE")
        else
          fail "exactly one of manifest and recipe is required"
        fi

        # Text from a release must not act as a workflow command, and nothing in the workspace is imported.
        token=$RANDOM$RANDOM$RANDOM$RANDOM
        echo "::stop-commands::$token"
        status=0
        PYTHONPATH=$GITHUB_ACTION_PATH "$RUNNER_TEMP/samebits/bin/python" -P -m samebits "${arguments[@]}" || status=$?
        echo "::$token::"
        [[ ! -e $reports/report.md ]] || cat "$reports/report.md" >>"$GITHUB_STEP_SUMMARY"
        exit "$status"

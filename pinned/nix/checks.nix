# The derivations of `nix flake check`. None needs the network once the pinned files are fetched.
{
  pkgs,
  source,
  samebits,
  converter,
}:
{
  # The shipped evidence verifies, with the model files absent (3), and one more byte in it is a mismatch (1).
  verify = pkgs.runCommand "samebits-verifies" { } ''
    export HOME=$TMPDIR
    expect_exit_code() {
      ${samebits.light}/bin/samebits verify release/manifest.json && status=0 || status=$?
      test $status = $1
    }
    cp -r --no-preserve=mode ${../releases/smollm2} release
    expect_exit_code 3
    echo >>release/evidence/imatrix.gguf
    expect_exit_code 1
    touch $out
  '';

  closure =
    pkgs.runCommand "samebits-excludes-torch-and-compiler"
      {
        disallowedRequisites = [
          converter
          pkgs.stdenv.cc
          pkgs.stdenv.cc.cc
        ];
      }
      ''
        echo ${samebits.light} ${samebits.deep} >$out
      '';

  converter = pkgs.runCommand "samebits-converter-starts" { } ''
    export HOME=$TMPDIR
    ${converter}/bin/python ${source.directory}/convert_hf_to_gguf.py --print-supported-models >$out 2>&1
    grep -q LlamaForCausalLM $out
  '';
}

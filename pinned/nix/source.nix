# The llama.cpp tree and the name of its pin. An overridden tree is identified by its hash.
{
  pkgs,
  pins,
  pinName,
  sourceOverride,
}:
let
  name =
    if sourceOverride == null then
      pinName
    else
      pkgs.lib.findFirst (candidate: pins.llama_cpp.${candidate}.tree == sourceOverride.narHash)
        (throw "the llama-cpp input has the tree hash ${sourceOverride.narHash}, which matches no pin in pinned/pins.toml")
        (builtins.attrNames pins.llama_cpp);
  pin = pins.llama_cpp.${name};
  upstream = pkgs.fetchFromGitHub {
    owner = dirOf pins.upstream;
    repo = baseNameOf pins.upstream;
    rev = pin.commit;
    hash = pin.tree;
  };
in
{
  inherit name;
  inherit (pin) tree;
  directory = "${if sourceOverride == null then upstream else sourceOverride}";
}

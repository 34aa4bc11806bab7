{
  description = "Rebuild a model release bit for bit, and verify its files";

  inputs = {
    nixpkgs.url = "github:NixOS/nixpkgs/nixos-unstable";

    # A placeholder for `--override-input llama-cpp path:TREE`, where TREE is any pin of pinned/pins.toml.
    # By default it follows nixpkgs, which means "not overridden". A locked input would duplicate the pin's hash.
    llama-cpp = {
      follows = "nixpkgs";
      flake = false;
    };
  };

  outputs =
    { nixpkgs, llama-cpp, ... }:
    import ./pinned/nix {
      inherit nixpkgs;
      pinName = "b10353";
      sourceOverride = if llama-cpp.outPath == nixpkgs.outPath then null else llama-cpp;
    };
}

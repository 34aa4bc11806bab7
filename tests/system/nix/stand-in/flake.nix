{
  description = "As much of nixpkgs as the CPU shell uses, made of the host's own programs";

  outputs = _: {
    lib = import ./lib.nix;
    # `nix develop` takes its bash from here.
    legacyPackages = builtins.mapAttrs (system: _: import ./. { inherit system; }) {
      aarch64-linux = null;
      x86_64-linux = null;
    };
  };
}

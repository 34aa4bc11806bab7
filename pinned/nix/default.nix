# The flake's outputs. Every version, digest and flag comes from ../pins.toml and ../locks.
{
  nixpkgs,
  pinName,
  sourceOverride,
}:
let
  inherit (nixpkgs) lib;
  pins = fromTOML (builtins.readFile ../pins.toml);

  mkOutputs =
    system:
    let
      # NVIDIA's libraries are not free software. Only the cuda backend uses them.
      pkgs = import nixpkgs {
        inherit system;
        config.allowUnfree = true;
      };
      source = import ./source.nix {
        inherit pkgs pins;
        inherit pinName sourceOverride;
      };
      environments = import ./environments.nix { inherit pkgs; };
      backends = lib.filterAttrs (name: _: builtins.elem system pins.backends.${name}.systems) (
        import ./backends.nix { inherit pkgs environments; }
      );
      builds = builtins.mapAttrs (
        name: backend:
        import ./llama-cpp.nix {
          inherit pkgs pins source;
          inherit name backend;
        }
      ) backends;
      samebits = import ./samebits.nix {
        inherit pkgs source environments;
        inherit backends builds;
      };
      renameAttrs = rename: lib.mapAttrs' (name: value: lib.nameValuePair (rename name) value);
      programs = {
        default = samebits.light;
        inherit (samebits) deep;
      };
    in
    {
      devShells = renameAttrs (name: if name == "cpu" then "default" else name) samebits.shells;
      packages = programs // renameAttrs (name: "llama-cpp-${name}") builds;
      apps = builtins.mapAttrs (_: program: {
        type = "app";
        program = "${program}/bin/samebits";
        meta.description = "The samebits command, without torch or a compiler";
      }) programs;
      checks = import ./checks.nix {
        inherit pkgs source samebits;
        converter = environments.mkStepEnvironment backends.cpu "converter";
      };
    };

  bySystem = builtins.mapAttrs (system: _: mkOutputs system) pins.systems;
in
lib.genAttrs [ "devShells" "packages" "apps" "checks" ] (
  kind: builtins.mapAttrs (_: outputs: outputs.${kind}) bySystem
)

# The samebits command and the shells. Each describes its toolchain in a JSON file for ../toolchain/prebuilt.py.
{
  pkgs,
  source,
  environments,
  backends,
  builds,
}:
let
  inherit (pkgs) lib;

  # samebits/ has relative symlinks to the other three directories.
  code = builtins.path {
    name = "samebits-code";
    path = ../..;
    filter = path: _: builtins.match "(samebits|pinned|verify|reproduce)(/.*)?" (toRelativePath path) != null;
  };
  toRelativePath = lib.removePrefix "${toString ../..}/";

  sandbox = lib.optionals pkgs.stdenv.hostPlatform.isLinux [ pkgs.bubblewrap ];
  describeBuild = build: build.record // { folder = build; };

  mkVariables = toolchain: {
    SAMEBITS_LLAMA_CPP = source.name;
    SAMEBITS_TOOLCHAIN = pkgs.writeText "samebits-toolchain.json" (
      builtins.toJSON (
        toolchain
        // {
          llama_cpp = source.name;
          inherit (source) tree;
        }
      )
    );
  };

  # -P: the working directory may be an untrusted release, so it must not be on sys.path.
  mkCommand =
    python: setup:
    pkgs.writeShellScriptBin "samebits" ''
      ${setup}
      unset PYTHONHOME
      PYTHONPATH=${code} exec ${python}/bin/python -P -m samebits "$@"
    '';

  mkApp =
    build:
    let
      exports = lib.mapAttrsToList (name: value: "${name}=${value}") (mkVariables {
        builds.cpu = build;
      });
      paths = map (tool: "${tool}/bin:") sandbox;
    in
    mkCommand (environments.mkSamebitsEnvironment "samebits") "export ${toString exports} PATH=${toString paths}$PATH";

  mkShell =
    name: backend:
    let
      python = environments.mkSamebitsEnvironment "dev";
      toolchain = {
        backend = name;
        source = source.directory;
        builds = lib.genAttrs [ "cpu" name ] (buildName: describeBuild builds.${buildName});
        environments = lib.genAttrs environments.stepLocks (
          lock: "${environments.mkStepEnvironment backend lock}/${environments.python.sitePackages}"
        );
        inherit (backend) variables;
        driver_libraries = backend.driverLibraries;
      };
      substitutionNotices = map (package: ''
        echo "samebits: ${package.pname} ${package.version} is from nixpkgs, in place of the locked one" >&2
      '') backend.torchFromNixpkgs;
    in
    pkgs.mkShellNoCC (
      mkVariables toolchain
      // {
        name = "samebits-${name}";
        packages = [
          python
          (mkCommand python "")
          builds.${name}
        ]
        ++ sandbox
        ++ backend.shellTools;
        NOX_DEFAULT_VENV_BACKEND = "none";
        shellHook = ''
          unset PYTHONHOME PYTHONPATH
          ${toString substitutionNotices}
        '';
      }
    );
in
{
  # Checking digests, fields and records needs no llama.cpp, so this one compiles nothing.
  light = mkApp (builds.cpu.record // { folder = pkgs.emptyDirectory; });
  deep = mkApp (describeBuild builds.cpu);
  shells = builtins.mapAttrs mkShell backends;
}

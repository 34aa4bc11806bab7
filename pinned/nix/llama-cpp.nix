# One backend's build of ../llama, with the settings that ../toolchain/llama_build.py uses for the host's compiler.
{
  pkgs,
  pins,
  source,
  name,
  backend,
}:
let
  inherit (pkgs) lib;
  inherit (backend) stdenv;
  inherit (stdenv.hostPlatform) system;

  layers = [
    pins.systems.${system}
    pins.backends.${name}
  ];
  flags = pins.systems.${system}.flags ++ pins.build.flags ++ pins.backends.${name}.flags or [ ];
  options =
    builtins.foldl' (merged: layer: merged // layer.cmake or { }) pins.build.cmake layers
    // backend.cmake
    // lib.genAttrs [ "CMAKE_C_FLAGS" "CMAKE_CXX_FLAGS" "CMAKE_ASM_FLAGS" ] (_: toString flags)
    // {
      LLAMA_SOURCE = source.directory;
      # The programs are copied from the build directory, and nixpkgs' linker sets their search paths.
      CMAKE_SKIP_BUILD_RPATH = "ON";
    };

  programs = [
    "llama-imatrix"
    "llama-perplexity"
    "llama-quantize"
    "llama-server"
    "quantiser-fast"
    "quantiser-off"
    "quantiser-on"
    "samebits-logits"
  ];
in
stdenv.mkDerivation {
  pname = "samebits-llama-cpp-${name}";
  version = source.name;
  __structuredAttrs = true;

  src = builtins.path {
    name = "samebits-llama";
    path = ../llama;
  };
  nativeBuildInputs = [
    pkgs.cmake
    pkgs.ninja
  ]
  ++ backend.buildTools;
  buildInputs = backend.libraries;

  cmakeFlags = lib.mapAttrsToList (key: value: "-D${key}=${value}") options;
  ninjaFlags = programs;
  installPhase = ''
    mkdir -p $out/bin
    (cd bin && cp ${toString programs} $out/bin)
  '';

  # `PrebuiltBuild` of ../toolchain/prebuilt.py, without the key `folder`.
  passthru.record = {
    inherit system flags;
    backend = name;
    compiler = "${stdenv.cc.cc.pname} ${stdenv.cc.cc.version} from Nix";
  };
}

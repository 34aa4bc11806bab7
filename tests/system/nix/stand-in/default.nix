# The tests copy this directory, and add host.json and, for the quick form, compiled/.
{ system, ... }:
let
  lib = import ./lib.nix;
  host = builtins.fromJSON (builtins.readFile ./host.json);

  mkDerivation =
    attributes:
    derivation (
      removeAttrs attributes [ "passthru" ]
      // {
        inherit system;
        name = attributes.name or "${attributes.pname}-${attributes.version}";
        builder = "/bin/bash";
        args = [ ./builder.sh ];
        outputs = [ "out" ];
      }
    )
    // attributes.passthru or { };

  runCommand =
    name: attributes: buildCommand:
    mkDerivation (attributes // { inherit name buildCommand; });

  runWithText =
    name: text: command:
    runCommand name { inherit text; } command;

  linkHostProgram = name: runCommand name { } "mkdir -p $out/bin; ln -s $(type -P ${name}) $out/bin";
  mkEmptyPackage = name: runCommand name { } "mkdir $out";
  compiler = mkEmptyPackage "gcc" // {
    pname = "the host's gcc";
    version = host.gcc;
    lib = mkEmptyPackage "gcc-lib";
  };
in
lib.genAttrs [ "cmake" "ninja" "unzip" ] linkHostProgram
# The host has a loader, libraries and certificates in the usual places, so nothing is patched.
// lib.genAttrs [ "autoPatchelfHook" "cacert" "emptyDirectory" "zlib" ] mkEmptyPackage
// {
  inherit lib runCommand;
  bashInteractive = linkHostProgram "bash";
  bubblewrap = linkHostProgram "bwrap";
  fetchFromGitHub = _: throw "the stand-in fetches nothing: override the llama-cpp input";

  python314 = {
    interpreter = host.python;
    sitePackages = "lib/python${host.python_version}/site-packages";
  };

  stdenv = {
    cc = mkEmptyPackage "gcc-wrapper" // {
      cc = compiler;
    };
    hostPlatform = {
      inherit system;
      isLinux = true;
    };
    mkDerivation =
      attributes:
      mkDerivation (
        attributes
        // (if attributes ? cmakeFlags && builtins.pathExists ./compiled then { compiled = ./compiled; } else { })
      );
  };

  stdenvNoCC.mkDerivation = mkDerivation;

  writeText = name: text: runWithText name text ''printf %s "$text" >$out'';
  writeShellScriptBin =
    name: text:
    runWithText name text ''
      mkdir -p $out/bin
      printf '#!/bin/bash\n%s' "$text" >$out/bin/${name}
      chmod +x $out/bin/${name}
    '';

  mkShellNoCC =
    attributes:
    mkDerivation (
      attributes
      // {
        PATH = builtins.concatStringsSep ":" (map (package: "${package}/bin") attributes.packages);
      }
    );
}

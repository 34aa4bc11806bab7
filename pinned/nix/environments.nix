# Virtual environments that contain exactly the wheels of a hash lock.
{ pkgs }:
let
  inherit (pkgs) lib;
  inherit (pkgs.stdenv.hostPlatform) system isLinux;
  readLock = import ./locks.nix { inherit lib; };
  removeDots = lib.replaceStrings [ "." ] [ "" ];

  python = pkgs.${"python" + removeDots (readLock "samebits").python};
  installer = pkgs.runCommand "pip" { } "${python.interpreter} -m venv $out";
  pip = "${installer}/bin/pip --no-cache-dir --disable-pip-version-check --quiet";

  # pip finds the file by its digest, on whichever index its variables name.
  fetchWheel =
    wheel:
    pkgs.runCommand "${wheel.package}-${wheel.version}.whl"
      {
        outputHashMode = "flat";
        outputHashAlgo = "sha256";
        outputHash = wheel.sha256;
        preferLocalBuild = true;
        impureEnvVars = lib.fetchers.proxyImpureEnvVars ++ [
          "PIP_CERT"
          "PIP_DEFAULT_TIMEOUT"
          "PIP_EXTRA_INDEX_URL"
          "PIP_FIND_LINKS"
          "PIP_INDEX_URL"
        ];
        nativeBuildInputs = [ pkgs.cacert ];
      }
      ''
        echo '${wheel.package}==${wheel.version} --hash=sha256:${wheel.sha256}' >requirements.txt
        ${pip} download --no-deps --only-binary=:all: --requirement requirements.txt --dest downloads
        mv downloads/*.whl $out
      '';

  mkEnvironment =
    name: wheels: fromNixpkgs:
    let
      imports = ../locks/${name}.imports;
      # Compiling all of torch takes ten times as long as importing what the steps use.
      isLarge = builtins.pathExists imports;
    in
    pkgs.stdenvNoCC.mkDerivation {
      name = "samebits-${name}-environment";
      __structuredAttrs = true;
      dontUnpack = true;
      wheels = map fetchWheel wheels;

      # Wheels expect libstdc++, zlib and the loader in /lib, where NixOS has nothing.
      nativeBuildInputs = [ pkgs.unzip ] ++ lib.optionals isLinux [ pkgs.autoPatchelfHook ];
      buildInputs = lib.optionals isLinux [
        pkgs.stdenv.cc.cc.lib
        pkgs.zlib
      ];
      autoPatchelfFlags = [ "--preserve-origin" ];
      # The host's driver, and the optional transports that torch and NVIDIA's plug-ins load on demand.
      autoPatchelfIgnoreMissingDeps = [
        "libcuda.so.*"
        "libfabric.so.*"
        "libibverbs.so.*"
        "libmlx5.so.*"
        "libmpi.so.*"
        "libnccl_ep.so.*"
        "liboshmem.so.*"
        "libpmix.so.*"
        "librdmacm.so.*"
        "libuc[ps].so.*"
      ];
      dontStrip = true;
      dontPatchELF = true;
      dontPatchShebangs = true;

      installPhase = ''
        # pip requires a version and tags in the file name. The real tags were checked on download.
        mkdir wheels
        for wheel in "''${wheels[@]}"; do
          record=$(unzip -Z1 "$wheel" | grep -x '[^/]*[.]dist-info/WHEEL')
          ln -s "$wheel" "wheels/''${record%.dist-info/WHEEL}-py3-none-any.whl"
        done
        ${python.interpreter} -m venv --without-pip $out
        ${pip} --python $out/bin/python install --no-index --no-deps ${lib.optionalString isLarge "--no-compile"} wheels/*
        # This file contains the build directory's path.
        rm $out/${python.sitePackages}/*.dist-info/direct_url.json
        for package in ${toString fromNixpkgs}; do
          ln -s $package/${python.sitePackages}/* $out/${python.sitePackages}
        done
      '';

      # After the ELF files are patched, so this also proves that they load.
      doInstallCheck = isLarge;
      installCheckPhase = lib.optionalString isLarge ''
        # Bytecode is valid only for the mtime that the store sets on its source.
        find $out -name '*.py' -type f -exec touch -d @1 {} +
        HOME=$TMPDIR PYTHONDONTWRITEBYTECODE= $out/bin/python -c "import $(xargs <${imports} | tr ' ' ,)"
      '';
    };
in
{
  inherit python;
  cudaRelease = lib.versions.majorMinor ((readLock "converter").versionOf "cuda-toolkit");

  mkSamebitsEnvironment = name: mkEnvironment name ((readLock name).wheels system "common") [ ];

  stepLocks = lib.subtractLists [ "samebits" "dev" ] (
    map (lib.removeSuffix ".toml") (builtins.attrNames (builtins.readDir ./wheels))
  );

  mkStepEnvironment =
    backend: name:
    let
      group = (readLock name).wheels system;
      torch = lib.optionals (backend.torchFromNixpkgs == [ ]) (group "torch");
    in
    mkEnvironment name (group "common" ++ torch) (
      lib.optionals (group "torch" != [ ]) backend.torchFromNixpkgs
    );
}

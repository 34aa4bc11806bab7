# Each backend's dependencies from nixpkgs. Its systems and CMake options are in ../pins.toml.
{ pkgs, environments }:
let
  inherit (pkgs) lib rocmPackages;
  # The release that the locked torch was built with, and the newest that the oldest allowed driver runs.
  cudaPackages = pkgs.${"cudaPackages_" + lib.replaceStrings [ "." ] [ "_" ] environments.cudaRelease};

  defaults = {
    inherit (pkgs) stdenv;
    buildTools = [ ];
    libraries = [ ];
    cmake = { };
    shellTools = [ ];
    variables = { };
    driverLibraries = [ ];
    # If not empty, these replace the locked torch and its CUDA libraries.
    torchFromNixpkgs = [ ];
  };
in
builtins.mapAttrs (_: backend: defaults // backend) {
  cpu = { };

  cuda = {
    stdenv = cudaPackages.backendStdenv;
    buildTools = [
      cudaPackages.cuda_nvcc
      pkgs.autoAddDriverRunpath
    ];
    libraries = [
      cudaPackages.cccl
      cudaPackages.cuda_cudart
      cudaPackages.libcublas
    ];
    # libcuda must match the kernel driver, so it is the host's: where NixOS, WSL, Debian and Fedora keep it.
    driverLibraries = map (directory: "${directory}/libcuda.so.1") [
      "/run/opengl-driver/lib"
      "/usr/lib/wsl/lib"
      "/usr/lib/${pkgs.stdenv.hostPlatform.system}-gnu"
      "/usr/lib64"
    ];
  };

  rocm = {
    libraries = [
      rocmPackages.clr
      rocmPackages.hipblas
      rocmPackages.rocblas
    ];
    cmake.CMAKE_HIP_COMPILER = "${rocmPackages.clr.hipClangPath}/clang++";
    # PyPI has no torch for ROCm.
    torchFromNixpkgs = [ environments.python.pkgs.torchWithRocm ];
  };

  vulkan = {
    buildTools = [ pkgs.shaderc ];
    libraries = [
      pkgs.spirv-headers
      pkgs.vulkan-headers
      pkgs.vulkan-loader
    ];
    shellTools = [ pkgs.vulkan-tools ];
    # The pinned Mesa, and none of the host's drivers or layers.
    variables = {
      VK_DRIVER_FILES = "${lib.getLib pkgs.mesa}/share/vulkan/icd.d";
      VK_LOADER_LAYERS_DISABLE = "~all~";
    };
  };

  # Metal comes with the macOS SDK in stdenv.
  metal = { };
}

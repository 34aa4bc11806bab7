# Reads a hash lock of ../locks together with its wheel table in ./wheels.
{ lib }:
name:
let
  file = ../locks/${name}.txt;
  wheelTable = fromTOML (builtins.readFile ./wheels/${name}.toml);
  stale = throw "pinned/locks/${name}.txt has changed: run `nox -s pin -- locks`";

  findMatches = pattern: text: builtins.filter builtins.isList (builtins.split pattern text);
  entries = map (parts: {
    package = builtins.elemAt parts 0;
    version = builtins.elemAt parts 1;
    digests = map builtins.head (findMatches "sha256:([0-9a-f]{64})" (builtins.elemAt parts 2));
  }) (findMatches "([a-z0-9-]+)==([^ ]+)([^\n]*)" (lib.replaceStrings [ "\\\n" ] [ "" ] (builtins.readFile file)));

  findLockedWheels =
    package: digestPrefix:
    builtins.concatMap (
      entry:
      map (sha256: {
        inherit package sha256;
        inherit (entry) version;
      }) (builtins.filter (lib.hasPrefix digestPrefix) entry.digests)
    ) (builtins.filter (entry: entry.package == package) entries);

  selectWheels =
    system: package: prefixes:
    if builtins.isString prefixes then
      findLockedWheels package prefixes
    else
      lib.optionals (prefixes ? ${system}) (findLockedWheels package prefixes.${system});
in
if lib.hasPrefix wheelTable.lock (builtins.hashFile "sha256" file) then
  {
    inherit (wheelTable) python;
    versionOf = package: (lib.findFirst (entry: entry.package == package) null entries).version;
    # A list of { package, version, sha256 }, for a system such as x86_64-linux.
    wheels = system: group: builtins.concatLists (lib.mapAttrsToList (selectWheels system) wheelTable.${group});
  }
else
  stale

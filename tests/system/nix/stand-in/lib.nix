# The functions of nixpkgs' library that the flake calls.
let
  inherit (builtins)
    attrNames
    filter
    listToAttrs
    stringLength
    substring
    ;
in
rec {
  inherit (builtins) replaceStrings;
  fetchers.proxyImpureEnvVars = [
    "http_proxy"
    "https_proxy"
    "no_proxy"
  ];
  versions.majorMinor = version: builtins.head (builtins.match "([0-9]+[.][0-9]+).*" version);

  optionals = condition: list: if condition then list else [ ];
  optionalString = condition: text: if condition then text else "";
  subtractLists = excluded: filter (element: !builtins.elem element excluded);
  findFirst =
    predicate: default: list:
    builtins.head (filter predicate list ++ [ default ]);

  nameValuePair = name: value: { inherit name value; };
  mapAttrsToList = function: set: map (name: function name set.${name}) (attrNames set);
  mapAttrs' = function: set: listToAttrs (mapAttrsToList function set);
  genAttrs = names: function: listToAttrs (map (name: nameValuePair name (function name)) names);
  filterAttrs = predicate: set: removeAttrs set (filter (name: !predicate name set.${name}) (attrNames set));

  hasPrefix = prefix: text: substring 0 (stringLength prefix) text == prefix;
  hasSuffix = suffix: text: removeSuffix suffix text != text;
  removePrefix = prefix: text: if hasPrefix prefix text then substring (stringLength prefix) (-1) text else text;
  removeSuffix =
    suffix: text:
    let
      length = stringLength text - stringLength suffix;
    in
    if length >= 0 && substring length (-1) text == suffix then substring 0 length text else text;
}

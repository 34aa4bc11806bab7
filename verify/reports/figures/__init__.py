"""The geometry of the HTML report's figures. The templates render it as SVG, and escape every name."""

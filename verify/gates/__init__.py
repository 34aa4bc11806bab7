"""Gates: rules over metrics, and the checks of a gate's verdict against its evidence."""

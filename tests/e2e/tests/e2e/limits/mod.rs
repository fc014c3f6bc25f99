//! What comes past a limit is refused quickly and clearly, and names stay text.

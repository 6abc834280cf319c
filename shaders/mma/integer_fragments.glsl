// The direct product on 8-bit codes, which its loaders pack. The sums are exact, in int32.

{% include "mma/fragments.glsl" %}

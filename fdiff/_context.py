"""All that adds to JAX's trace context, which makes every compiled function compile again.

So it is loaded together with JAX or with fdiff, whichever comes later, and not on first use.
"""

import jax
import jax.extend  # Importing it adds to the context too.

# True under `checked`, where compiled code tells the host of each failure.
CHECKING = jax.make_user_context(False)

site_name: fdiff
site_description: Automatic differentiation on JAX that is right however you nest it, and loud when it cannot be
use_directory_urls: false # so that site/index.html opens without a server

theme:
  name: mkdocs
  hljs_languages: [python-repl]

nav:
  - Start:
      - Overview: index.md
      - Coming from JAX, optimistix or diffrax: migrating.md
      - Applications: applications.md
  - Capabilities:
      - Operators: operators.md
      - Solvers: solvers.md
      - Constraints: constraints.md
      - Training and scale: training.md
      - Games: games.md
      - Loops: loops.md
      - ODEs: odes.md
      - Stiff systems and DAEs: stiff.md
      - Linear systems: linear.md
      - Functions of a matrix: matrices.md
      - Integrals: integrals.md
      - Kinks: kinks.md
      - Black boxes: black-boxes.md
      - Sparse derivatives: sparse.md
      - Taylor mode: taylor.md
      - Reference backend: reference.md
      - Checking derivatives: testing.md
      - Rounding errors: rounding.md
  - Help:
      - Failure and troubleshooting: failure.md
      - Compile time and speed: performance.md
      - Limits: limits.md
  - API: api.md
  - Figures: figures.md
  - Architecture: architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

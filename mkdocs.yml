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
      - Failure: failure.md
      - Constraints: constraints.md
      - Training and scale: training.md
      - Games: games.md
      - Loops: loops.md
      - ODEs: odes.md
      - Stiff systems and DAEs: stiff.md
      - Linear systems: linear.md
      - Matrices: matrices.md
      - Integrals: integrals.md
      - Kinks: kinks.md
      - Black boxes: black-boxes.md
      - Sparse derivatives: sparse.md
      - Taylor mode: taylor.md
      - Reference backend: reference.md
      - Testing: testing.md
      - Rounding errors: rounding.md
  - When something goes wrong: troubleshooting.md
  - API: api.md
  - Limits: limits.md
  - Figures: figures.md
  - Architecture: architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      use_pygments: false
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/.site/examples.py]
            docstring_section_style: list
            heading_level: 3
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_root_members_full_path: true
            show_source: false

# In a clone: conda env create -f environment.yml && conda activate cllib && cllib run
name: cllib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - swig
  - cxx-compiler
  - pip
  - pip:
      # The libraries come from pyproject.toml. The compiler is for Box2D.
      - --editable .[book,lander]

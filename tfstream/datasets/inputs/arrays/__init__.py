"""Arrays on disk as an input of `tfstream convert`. `opening` chooses one of three inputs:

    array_files      arrays whose rows are samples
    array_episodes   episodes, which `layouts` finds in `hdf5_groups`, in whole files or between marks
    step_files       a file for each time step. It shares `surveyed` with `array_episodes`

`values` finds the fields that hold what differs between episodes, and the image files in rows of bytes.
"""
